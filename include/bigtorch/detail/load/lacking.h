#pragma once

// The error for tensors that a checkpoint lacks. The list may be long, so the advice comes last.

#include <map>
#include <string>
#include <unordered_set>
#include <vector>

#include "bigtorch/detail/load/composite.h"
#include "bigtorch/detail/load/prefix.h"
#include "bigtorch/detail/load/rules.h"

namespace bigtorch::detail {

/// Advice on keys such as "LayerNorm.gamma", which no prefix change could match.
[[nodiscard]] inline std::string advise_on_endings(const ModuleTree& tree,
                                                   const LazyTensors& tensors) {
  constexpr std::size_t kMostShown = 4;
  const std::map<std::string_view, std::string_view> from_tensorflow{{"gamma", "weight"},
                                                                     {"beta", "bias"}};
  std::unordered_set<std::string_view> seen;
  for (const auto& node : tree.nodes()) seen.insert(last_component(node.name));
  std::vector<std::string> keys;
  std::vector<std::string> rules;
  for (const auto& [key, tensor] : tensors) {
    if (seen.contains(last_component(key))) continue;
    // Renaming one of these would give wrong values.
    if (const CompositeWeight* weight = composite_of(tensor))
      return " In the file, " + explain_composite(*weight);
    if (keys.size() == kMostShown) continue;
    seen.insert(last_component(key));
    keys.push_back(key);
    if (const auto known = from_tensorflow.find(last_component(key));
        known != from_tensorflow.end())
      rules.push_back(text("rules::rename(\"*.", known->first, "\", \"*.", known->second, "\")"));
  }
  if (keys.empty()) return "";
  return " No name in the model ends like " + join(keys) +
         (rules.empty() ? ": rules::rename can change such keys." : ": try " + join(rules) + ".");
}

/// `lacking` has the owners of tie groups. `nearest` is the prefix change that most of them fit.
[[noreturn]] inline void fail_for_lacking(const ModuleTree& tree, std::vector<int> lacking,
                                          const RuleResults& file, const std::string& origin,
                                          const std::optional<NearPrefix>& nearest) {
  const auto is_matched = [&](int owner) {
    const auto group = tree.group(owner);
    return std::any_of(group.begin(), group.end(), [&](int i) {
      return file.tensors.contains(nearest->change.key_for(tree[i].name));
    });
  };
  std::string advice;
  std::string premise;
  if (nearest && nearest->change.is_safe() &&
      !std::all_of(lacking.begin(), lacking.end(), is_matched)) {
    premise = text(" Once the load has ", nearest->change.describe(), ", ", nearest->score,
                   " parameters match.");
    std::erase_if(lacking, is_matched);
  } else if (nearest) {
    advice =
        text(" With ", nearest->change.as_rule(), ", ", nearest->score, " parameters would match.");
  }
  for (const KeyRule* rule : file.idle_rules) {
    if (!rule->from.empty() && !rule->to.empty())
      advice += " The rule for '" + rule->from[0] + "' matches no key.";
  }
  advice += advise_on_endings(tree, file.tensors);

  std::vector<std::string> names;
  names.reserve(lacking.size());
  for (const int i : lacking) names.push_back(tree[i].name);
  if (advice.empty() &&
      std::any_of(lacking.begin(), lacking.end(), [&](int i) { return tree[i].is_parameter(); }))
    advice = " If one shares another's data, say so with tie_parameters.";
  fail<CheckpointError>(origin, " does not fit the model.", premise, " It lacks ", names.size(),
                        " of the model's tensors: ", join(names),
                        ". allow_missing would load without them.", advice);
}

}  // namespace bigtorch::detail
