#pragma once

// Copies the files that go with a model's weights from one folder to another.

#include <bigtorch/checkpoint/checkpoint.h>
#include <bigtorch/util/text_file.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string>

#include "cli/embedded_files.h"

namespace cli {

/// JSON becomes UTF-8, however it was saved. Any other file keeps its bytes.
inline std::string read_model_file(const std::filesystem::path& path) {
  if (path.extension() == ".json") return bigtorch::read_text_file(path);
  std::ifstream in;
  if (std::filesystem::is_regular_file(path)) in.open(path, std::ios::binary);
  if (!in.is_open()) throw bigtorch::Error("cannot read " + path.string());
  return {std::istreambuf_iterator<char>(in), {}};
}

struct ModelFolder {
  FilesByName files{};
  /// What else the folder holds, apart from the checkpoint and hidden files.
  std::set<std::string> others{};
};

inline ModelFolder read_model_folder(const std::filesystem::path& folder,
                                     const bigtorch::Checkpoint& checkpoint) {
  ModelFolder result;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (is_model_file_name(name)) {
      result.files[name] = read_model_file(entry.path());
    } else if (!name.starts_with('.') && !name.ends_with(".metadata") &&
               !name.ends_with(".distcp")) {
      result.others.insert(name);
    }
  }
  result.others.erase(checkpoint.path().filename());
  for (const auto& shard : checkpoint.shards()) result.others.erase(shard.path.filename());
  // A config may name Python files of the folder as its classes.
  const bool has_own_code = std::ranges::any_of(result.files, [](const auto& file) {
    return file.second.find("\"auto_map\"") != std::string::npos;
  });
  std::erase_if(result.others, [&](const std::string& name) {
    if (!has_own_code || !name.ends_with(".py")) return false;
    result.files[name] = read_model_file(folder / name);
    return true;
  });
  return result;
}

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

/// Each file appears whole, and replaces a link rather than what the link points to.
inline void write_model_files(const FilesByName& files, const std::filesystem::path& folder) {
  for (const auto& [name, bytes] : files) {
    const std::filesystem::path partial = folder / ("." + name + ".partial");
    std::filesystem::remove(partial);
    std::ofstream out(partial, std::ios::binary);
    out << bytes;
    out.close();
    if (!out) throw bigtorch::Error("cannot write " + (folder / name).string());
    std::filesystem::rename(partial, folder / name);
  }
}

}  // namespace cli
