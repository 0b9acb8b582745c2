#pragma once

// The error for tensors that a checkpoint lacks: first what differs, and then advice.

#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "bigtorch/detail/load/composite.h"
#include "bigtorch/detail/load/prefix.h"
#include "bigtorch/detail/load/rules.h"

namespace bigtorch::detail {

/// "a, b, c, d, e and 49 more".
[[nodiscard]] inline std::string first_few(const std::vector<std::string>& items) {
  constexpr std::size_t kMostShown = 5;
  if (items.size() <= kMostShown) return join(items);
  return text(join(std::span(items).first(kMostShown)), " and ", items.size() - kMostShown,
              " more");
}

/// The rules for a key that ends as TensorFlow and Flax name their weights, or "".
[[nodiscard]] inline std::string rules_for_ending(std::string_view ending,
                                                  const LazyTensors& tensors) {
  if (ending == "gamma") return rename_rule("*.gamma", "*.weight");
  if (ending == "beta") return rename_rule("*.beta", "*.bias");
  // A dense layer's kernel is the transpose of its weight. A convolution's needs more than that.
  const auto is_other_kernel = [](const auto& item) {
    return last_component(item.first) == "kernel" && item.second.dim() != 2;
  };
  if (ending != "kernel" || std::any_of(tensors.begin(), tensors.end(), is_other_kernel)) return "";
  return R"(rules::transpose("*.kernel"), )" + rename_rule("*.kernel", "*.weight");
}

/// Advice on keys such as "LayerNorm.gamma", which no prefix change could match.
[[nodiscard]] inline std::string advise_on_endings(const ModuleTree& tree,
                                                   const LazyTensors& tensors) {
  constexpr std::size_t kMostShown = 4;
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
    if (std::string known = rules_for_ending(last_component(key), tensors); !known.empty())
      rules.push_back(std::move(known));
  }
  if (keys.empty()) return "";
  return " No name in the model ends like " + join(keys) +
         (rules.empty() ? ". If they hold the very same values as the model's tensors do, "
                          "rules::rename can give them its names."
                        : ": try " + join(rules) + ".");
}

/// Renaming keys would load the layers that a LoRA adapter wraps, and lose what it adds to them.
inline void refuse_adapter_keys(const LazyTensors& tensors, const std::string& origin) {
  for (const auto& [key, tensor] : tensors) {
    if (!has_components(key, "lora_A") && !has_components(key, "lora_down")) continue;
    fail<CheckpointError>(
        origin, " does not fit the model: it holds a LoRA adapter, with keys such as '", key,
        "'. Load the base model's weights and then the adapter, or save what "
        "peft's merge_and_unload returns.");
  }
}

/// How a checkpoint differs from a model.
struct Mismatch {
  /// The owners of the tie groups that have no key.
  std::vector<int> lacking{};
  /// A clause for each tensor of another shape or kind.
  std::vector<std::string> misfits{};
  std::vector<std::string> unused_keys{};

  /// Drops the names and the keys that `change` would pair.
  void assume(const PrefixChange& change, const ModuleTree& tree, const LazyTensors& tensors) {
    std::unordered_set<std::string> paired;
    std::erase_if(lacking, [&](int owner) {
      const std::size_t before = paired.size();
      for (const int i : tree.group(owner)) {
        std::string key = change.key_for(tree[i].name);
        if (tensors.contains(key)) paired.insert(std::move(key));
      }
      return paired.size() > before;
    });
    std::erase_if(unused_keys, [&](const std::string& key) { return paired.contains(key); });
  }

  /// Sentences on the names that only one side has.
  [[nodiscard]] std::string describe_names(const ModuleTree& tree) const {
    std::vector<std::string> names;
    names.reserve(lacking.size());
    for (const int i : lacking) names.push_back(tree[i].name);
    return text(
        " It lacks ", names.size(), " of the model's tensors: ", first_few(names), ".",
        misfits.empty() ? " allow_missing would load without them." : "",
        unused_keys.empty() ? "" : " The model has no place for " + first_few(unused_keys) + ".");
  }
};

/// `nearest` is the prefix change that most of the lacking tensors fit.
[[noreturn]] inline void fail_for_lacking(const ModuleTree& tree, Mismatch mismatch,
                                          const RuleResults& file, const std::string& origin,
                                          const std::optional<NearPrefix>& nearest) {
  refuse_adapter_keys(file.tensors, origin);
  Mismatch remaining = mismatch;
  if (nearest) remaining.assume(nearest->change, tree, file.tensors);
  std::string advice;
  std::string premise;
  if (nearest && nearest->change.is_safe() && !remaining.lacking.empty()) {
    premise = text(" Once the load has ", nearest->change.describe(), ", ", nearest->score,
                   " parameters match.");
    mismatch = std::move(remaining);
  } else if (nearest) {
    advice =
        text(" With ", nearest->change.as_rule(), ", ", nearest->score, " parameters would match.");
  }
  for (const KeyRule* rule : file.idle_rules) {
    if (!rule->from.empty() && !rule->to.empty())
      advice += " The rule for '" + rule->from[0] + "' matches no key.";
  }
  advice += advise_on_endings(tree, file.tensors);

  const bool lacks_parameter = std::any_of(mismatch.lacking.begin(), mismatch.lacking.end(),
                                           [&](int i) { return tree[i].is_parameter(); });
  if (advice.empty() && mismatch.misfits.empty() && lacks_parameter)
    advice = " If one shares another's data, say so with tie_parameters.";
  fail<CheckpointError>(origin, " does not fit the model", mismatch.misfits.empty() ? "" : ": ",
                        first_few(mismatch.misfits), ".", premise, mismatch.describe_names(tree),
                        advice);
}

}  // namespace bigtorch::detail
