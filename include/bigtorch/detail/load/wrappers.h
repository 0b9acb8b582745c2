#pragma once

// A model whose blocks were each compiled or wrapped has keys such as "layers.0._orig_mod.weight".

#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "bigtorch/detail/load/prefix.h"

namespace bigtorch::detail {

struct Unwrapped {
  LazyTensors tensors{};
  /// The names that were removed.
  std::set<std::string> wrappers{};
};

/// The key without those of the wrappers' names in it that `removes` accepts. Its last component
/// stays, and so do the wrappers at its start, which are a prefix.
template <class Removes>
[[nodiscard]] std::string unwrapped_key(std::string_view key, const Removes& removes) {
  std::string result(leading_wrappers(key));
  key.remove_prefix(result.size());
  for (auto dot = key.find('.'); dot != std::string_view::npos; dot = key.find('.')) {
    const std::string_view component = key.substr(0, dot);
    if (!is_wrapper_name(component) || !removes(component)) result += key.substr(0, dot + 1);
    key.remove_prefix(dot + 1);
  }
  return result += key;
}

/// Removes the wrappers' names that no module of the model has. Keys that would then be the same
/// stay as they are. Returns nothing if there is none to remove.
[[nodiscard]] inline std::optional<Unwrapped> without_inner_wrappers(const ModuleTree& tree,
                                                                     const LazyTensors& tensors) {
  std::set<std::string_view> in_model;
  for (const auto& node : tree.nodes()) {
    if (is_wrapper_name(last_component(node.name))) in_model.insert(last_component(node.name));
  }
  Unwrapped result;
  const auto removes = [&](std::string_view wrapper) {
    if (in_model.contains(wrapper)) return false;
    result.wrappers.emplace(wrapper);
    return true;
  };
  std::vector<std::string> keys;
  for (const auto& [key, tensor] : tensors) keys.push_back(unwrapped_key(key, removes));
  if (result.wrappers.empty()) return std::nullopt;
  std::unordered_map<std::string_view, int> uses;
  for (const std::string& key : keys) ++uses[key];
  auto new_key = keys.begin();
  for (const auto& [key, tensor] : tensors) {
    result.tensors.set(uses[*new_key] == 1 ? *new_key : key, tensor);
    ++new_key;
  }
  return result;
}

}  // namespace bigtorch::detail
