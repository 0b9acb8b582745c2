#pragma once

// Changes a model's config files so that they describe its converted weights.

#include <bigtorch/error.h>

#include <array>
#include <nlohmann/json.hpp>

#include "cli/embedded_files.h"

namespace cli {

inline std::string replace_all(std::string text, std::string_view from, std::string_view to) {
  for (auto at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size()))
    text.replace(at, from.size(), to);
  return text;
}

/// How a conversion changes the weights.
struct WeightChanges {
  /// As Python spells it. Empty if each tensor keeps its own.
  std::string dtype{};
  /// Whether quantised weights become their values.
  bool decodes = false;
};

inline void update_config(nlohmann::ordered_json& config, const WeightChanges& changes) {
  config.erase("transformers_weights");
  for (const char* key : {"quantization_config", "compression_config"}) {
    if (changes.decodes) config.erase(key);
  }
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (!changes.dtype.empty() && config.contains(key)) config[key] = changes.dtype;
  }
}

/// Makes config.json true of the converted weights. If it already is, it stays byte for byte.
inline void describe_converted_weights(FilesByName& files, const WeightChanges& changes) {
  for (const char* name : {"quantize_config.json", "quant_config.json"}) {
    if (changes.decodes) files.erase(name);
  }
  if (!files.contains("config.json")) return;
  // Python writes two words for floats that are not JSON, so numbers stand in for them meanwhile.
  constexpr std::array kStandIns{std::pair{"Infinity", "7311452219048861001"},
                                 std::pair{"NaN", "7311452219048861002"}};
  std::string text = files["config.json"];
  for (const auto& [word, number] : kStandIns) text = replace_all(text, word, number);
  const auto is_shallow = [](int depth, auto /*event*/, const auto& /*value*/) {
    return depth <= 32 ? true : throw bigtorch::Error("config.json nests more than 32 levels deep");
  };
  const auto before = nlohmann::ordered_json::parse(text, is_shallow, /*allow_exceptions=*/false);
  if (!before.is_object()) throw bigtorch::Error("config.json is not a valid JSON object");
  nlohmann::ordered_json config = before;
  update_config(config, changes);
  // The parts of a model, such as its text and its vision model, have configs of their own.
  for (const auto& part : config.items()) {
    const bool is_model = part.key().ends_with("_config") && part.key() != "quantization_config";
    if (is_model && part.value().is_object()) update_config(part.value(), changes);
  }
  if (config == before) return;
  text = config.dump(2) + "\n";
  for (const auto& [word, number] : kStandIns) text = replace_all(text, number, word);
  files["config.json"] = text;
}

}  // namespace cli
