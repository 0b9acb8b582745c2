#pragma once

// Finding how a checkpoint's keys differ from a model's names by a prefix.

#include <optional>
#include <set>
#include <string>
#include <unordered_set>
#include <vector>

#include "bigtorch/checkpoint/lazy_tensor.h"
#include "bigtorch/module/tree.h"

namespace bigtorch::detail {

/// Whether this is the name under which a wrapper keeps the module that it wraps. The wrappers are
/// those of DistributedDataParallel, torch.compile, activation checkpointing and FSDP.
[[nodiscard]] inline bool is_wrapper_name(std::string_view component) {
  return component == "module" || component == "_orig_mod" ||
         component == "_checkpoint_wrapped_module" || component == "_fsdp_wrapped_module" ||
         component == "_fpw_module";
}

/// The wrappers' names at the start of a key, each with its dot.
[[nodiscard]] inline std::string_view leading_wrappers(std::string_view key) {
  std::size_t end = 0;
  for (auto dot = key.find('.');
       dot != std::string_view::npos && is_wrapper_name(key.substr(end, dot - end));
       dot = key.find('.', end))
    end = dot + 1;
  return key.substr(0, end);
}

/// As the user would write it.
[[nodiscard]] inline std::string rename_rule(std::string_view from, std::string_view to) {
  return text("rules::rename(\"", from, "\", \"", to, "\")");
}

/// The model has `in_model` where the file has `in_file`. Names outside it are the same in both.
struct PrefixChange {
  std::string in_file{};
  std::string in_model{};

  [[nodiscard]] std::string key_for(const std::string& name) const {
    if (name.starts_with(in_model)) return in_file + name.substr(in_model.size());
    return wrappers() + name;
  }

  [[nodiscard]] std::string wrappers() const { return std::string(leading_wrappers(in_file)); }

  /// Swapping one real name for another could load a decoder into an encoder, so it is only ever
  /// suggested.
  [[nodiscard]] bool is_safe() const { return in_model.empty() || wrappers() == in_file; }

  [[nodiscard]] std::string describe() const {
    if (in_file == in_model) return "";
    if (in_model.empty()) return "removed the prefix '" + in_file + "'";
    if (in_file.empty()) return "added the prefix '" + in_model + "'";
    return "replaced the prefix '" + in_file + "' by '" + in_model + "'";
  }

  /// The rules that make the same change.
  [[nodiscard]] std::string as_rule() const {
    const std::string rule = rename_rule(in_file + "*", in_model + "*");
    return is_safe() || wrappers().empty() ? rule
                                           : rule + ", " + rename_rule(wrappers() + "*", "*");
  }

  bool operator<(const PrefixChange& other) const {
    return std::tie(in_file, in_model) < std::tie(other.in_file, other.in_model);
  }
};

/// Counts the tensors of `wanted` that have no key of their own under `change`. Stops counting past
/// `enough`.
[[nodiscard]] inline std::size_t count_unmatched(const ModuleTree& tree,
                                                 const std::vector<int>& wanted,
                                                 const LazyTensors& tensors,
                                                 const PrefixChange& change, std::size_t enough) {
  std::unordered_set<const LazyTensor*> used;
  std::size_t unmatched = 0;
  for (const int owner : wanted) {
    bool found = false;
    for (const int i : tree.group(owner)) {
      const LazyTensor* tensor = tensors.find(change.key_for(tree[i].name));
      if (tensor != nullptr && used.insert(tensor).second) found = true;
    }
    if (!found && ++unmatched > enough) break;
  }
  return unmatched;
}

/// Adds every change under which `name` is some key.
inline void add_candidates(const std::string& name, const LazyTensors& tensors,
                           std::set<PrefixChange>& candidates) {
  for (const auto& [key, tensor] : tensors) {
    std::string_view in_file = key;
    std::string_view in_model = name;
    while (!in_file.empty() && !in_model.empty() &&
           last_component(in_file) == last_component(in_model)) {
      in_file = parent_name(in_file);
      in_model = parent_name(in_model);
    }
    const auto dotted = [](std::string_view text) {
      return text.empty() ? "" : std::string(text) + ".";
    };
    if (in_file.size() < key.size()) candidates.insert({dotted(in_file), dotted(in_model)});
  }
}

/// Whether the change would put other tensors in the place of some that already have the right
/// name, as renaming a decoder's keys would in a file whose encoder lacks one.
[[nodiscard]] inline bool displaces_matches(const ModuleTree& tree, const std::vector<int>& wanted,
                                            const LazyTensors& tensors,
                                            const PrefixChange& change) {
  return std::any_of(wanted.begin(), wanted.end(), [&](int i) {
    const std::string& name = tree[i].name;
    return name.starts_with(change.in_model) && tensors.contains(change.wrappers() + name) &&
           tensors.contains(change.key_for(name));
  });
}

struct NearPrefix {
  PrefixChange change;
  /// The parameters that it matches, as "5 of 6".
  std::string score;
};

/// The best of the candidates, if it matches at least half of the `unmatched` parameters.
[[nodiscard]] inline std::optional<NearPrefix> nearest_prefix(
    const ModuleTree& tree, const std::vector<int>& wanted, const LazyTensors& tensors,
    const std::set<PrefixChange>& candidates, std::size_t unmatched) {
  // A hint is worth a bounded search only. The true change is among the shortest.
  constexpr std::size_t kMostTried = 32;
  std::vector<PrefixChange> ranked(candidates.begin(), candidates.end());
  std::stable_sort(ranked.begin(), ranked.end(), [](const auto& a, const auto& b) {
    return a.in_file.size() + a.in_model.size() < b.in_file.size() + b.in_model.size();
  });
  ranked.resize(std::min(ranked.size(), kMostTried));
  std::optional<NearPrefix> nearest;
  std::size_t best = unmatched / 2 + 1;
  for (const auto& change : ranked) {
    const std::size_t left = count_unmatched(tree, wanted, tensors, change, best);
    if (left >= best || (!change.is_safe() && displaces_matches(tree, wanted, tensors, change)))
      continue;
    best = left;
    nearest = {change, text(wanted.size() - left, " of ", wanted.size())};
  }
  return nearest;
}

struct PrefixSearch {
  PrefixChange change{};
  /// Each safe change that matches every parameter, written as a rule. Several are an error.
  std::vector<std::string> rules_that_fit{};
  /// If there is none, the change that matches the most.
  std::optional<NearPrefix> nearest{};

  [[nodiscard]] const PrefixChange& best_change() const {
    return nearest ? nearest->change : change;
  }
};

/// `wanted` are the parameters that a change must match.
[[nodiscard]] inline PrefixSearch find_prefix_change(const ModuleTree& tree,
                                                     const std::vector<int>& wanted,
                                                     const LazyTensors& tensors) {
  const std::size_t unmatched = count_unmatched(tree, wanted, tensors, {}, wanted.size());
  if (unmatched == 0) return {};
  std::set<PrefixChange> candidates;
  for (const int owner : {wanted.front(), wanted[wanted.size() / 2]}) {
    for (const int i : tree.group(owner)) add_candidates(tree[i].name, tensors, candidates);
  }
  PrefixSearch result;
  for (const auto& change : candidates) {
    if (!change.is_safe() || count_unmatched(tree, wanted, tensors, change, 0) > 0) continue;
    result.change = change;
    result.rules_that_fit.push_back(change.as_rule());
  }
  if (result.rules_that_fit.empty())
    result.nearest = nearest_prefix(tree, wanted, tensors, candidates, unmatched);
  return result;
}

}  // namespace bigtorch::detail
