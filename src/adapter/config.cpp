#include "adapter/config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <regex>

#include "formats/json/json.h"

namespace bigtorch::detail {
namespace {

constexpr std::size_t kMostPatternBytes = 1024;
constexpr std::size_t kMostPatterns = 16384;

/// The keys that are read here, or that say nothing which the file's tensors do not. Any other key
/// that is set turns on a variant of LoRA, as `use_dora` does, perhaps one of a later release.
constexpr auto kPlainLoraKeys = std::to_array<std::string_view>({"alpha_pattern",
                                                                 "astra_config",
                                                                 "auto_mapping",
                                                                 "base_model_name_or_path",
                                                                 "bias",
                                                                 "corda_config",
                                                                 "eva_config",
                                                                 "exclude_modules",
                                                                 "fan_in_fan_out",
                                                                 "inference_mode",
                                                                 "init_lora_weights",
                                                                 "layers_pattern",
                                                                 "layers_to_transform",
                                                                 "loftq_config",
                                                                 "lora_alpha",
                                                                 "lora_dropout",
                                                                 "lora_ga_config",
                                                                 "megatron_core",
                                                                 "modules_to_save",
                                                                 "peft_type",
                                                                 "peft_version",
                                                                 "qalora_group_size",
                                                                 "r",
                                                                 "rank_pattern",
                                                                 "revision",
                                                                 "runtime_config",
                                                                 "target_modules",
                                                                 "task_type",
                                                                 "use_rslora"});

/// With the other ways to initialise, PEFT changes the base's weights or how the adapter trains.
constexpr auto kPlainInitialisations =
    std::to_array<std::string_view>({"gaussian", "eva", "orthogonal", "nora"});

void refuse_lora_variants(const nlohmann::json& json, const std::string& origin) {
  if (const std::string type = json.value("peft_type", "LORA"); type != "LORA")
    fail<CheckpointError>(origin, " has the peft_type ", type, ", and only LORA is supported");
  for (const auto& [key, value] : json.items()) {
    const bool is_set = !value.empty() && value != false;
    if (!is_set || std::ranges::count(kPlainLoraKeys, key) > 0) continue;
    fail<CheckpointError>(origin, " sets ", key, key == "use_dora" ? " (DoRA)" : "",
                          ", which is not supported. Merge the adapter into its base with PEFT");
  }
  const nlohmann::json start = json.value("init_lora_weights", nlohmann::json());
  if (start.is_string() &&
      std::ranges::count(kPlainInitialisations, start.get<std::string>()) == 0) {
    fail<CheckpointError>(origin, " sets init_lora_weights to ", start.get<std::string>(),
                          ", which is not supported. Save it as plain LoRA with PEFT's "
                          "path_initial_model_for_weight_conversion, or merge it into its base");
  }
}

/// As in PEFT, a pattern is a regular expression for the last components of a module's name.
std::function<bool(const std::string&)> module_matcher(const std::string& pattern,
                                                       const std::string& origin) {
  if (pattern.size() > kMostPatternBytes)
    fail<CheckpointError>(origin, " has a pattern of more than ", kMostPatternBytes, " bytes");
  // A config may name each of hundreds of modules, and regular expressions are slow.
  if (pattern.find_first_of("\\^$*+?()[]{}|") == std::string::npos) {
    return [pattern](const std::string& name) {
      const auto same = [](char wanted, char letter) { return wanted == '.' || wanted == letter; };
      return name.size() >= pattern.size() &&
             std::equal(pattern.rbegin(), pattern.rend(), name.rbegin(), same) &&
             (name.size() == pattern.size() || name[name.size() - pattern.size() - 1] == '.');
    };
  }
  try {
    // These are anchors in Python, and would be taken for letters here.
    if (std::regex_search(pattern, std::regex(R"(\\[AZz])")))
      throw std::regex_error(std::regex_constants::error_escape);
    // This flag of libstdc++ rules out backtracking, which a stranger's pattern could make endless.
    const std::regex expression("(.*\\.)?(" + pattern + ")",
                                std::regex::nosubs | std::regex_constants::__polynomial);
    return [expression](const std::string& name) { return std::regex_match(name, expression); };
  } catch (const std::regex_error&) {
    fail<CheckpointError>(origin, " has the pattern '", pattern,
                          "', which is not a regular expression that is supported");
  }
}

}  // namespace

LoraConfig::LoraConfig(const std::string& json, const std::string& origin) {
  // The order of the patterns matters, and the tree below does not keep it.
  std::vector<JsonPath> patterns;
  walk_json(json, origin, [&](const JsonPath& path, const JsonValue& /*value*/) {
    if (path.size() == 2 && (path[0] == "rank_pattern" || path[0] == "alpha_pattern"))
      patterns.push_back(path);
    if (patterns.size() > kMostPatterns)
      fail<CheckpointError>(origin, " has more than ", kMostPatterns, " patterns");
  });
  std::string key = "peft_type";
  try {
    const nlohmann::json tree = nlohmann::json::parse(json);
    refuse_lora_variants(tree, origin);
    const auto read = [&](const char* name, auto& field) {
      if (key = name; tree.contains(key) && !tree.at(key).is_null()) tree.at(key).get_to(field);
    };
    read("r", rank_.usual);
    read("lora_alpha", alpha_.usual);
    read("lora_dropout", dropout);
    read("use_rslora", use_rslora_);
    read("fan_in_fan_out", fan_in_fan_out);
    read("modules_to_save", modules_to_save);
    for (const JsonPath& path : patterns) {
      key = path[0];
      (key == "rank_pattern" ? rank_ : alpha_)
          .patterns.emplace_back(module_matcher(path[1], origin),
                                 tree.at(key).at(path[1]).get<double>());
    }
  } catch (const nlohmann::json::exception& error) {
    fail<CheckpointError>(origin, " has a wrong value for ", key, ": ", error.what());
  }
  if (dropout < 0 || dropout > 1)
    fail<CheckpointError>(origin, " has a lora_dropout that is not between 0 and 1");
}

std::string LoraConfig::write(const AdapterOptions& options) {
  const nlohmann::json json{{"peft_type", "LORA"},
                            {"target_modules", options.target_modules},
                            {"r", options.rank},
                            {"lora_alpha", options.alpha},
                            {"lora_dropout", options.dropout},
                            {"use_rslora", options.use_rslora},
                            {"fan_in_fan_out", options.fan_in_fan_out},
                            {"bias", "none"}};
  return dump_json(json, 2) + "\n";
}

double LoraConfig::scale(const std::string& module) const {
  return alpha_.of(module) / (use_rslora_ ? std::sqrt(rank(module)) : rank(module));
}

double LoraConfig::ByModule::of(const std::string& module) const {
  for (const auto& [matches, value] : patterns) {
    if (matches(module)) return value;
  }
  return usual;
}

}  // namespace bigtorch::detail
