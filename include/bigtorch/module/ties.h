#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "bigtorch/detail/core/ties.h"
#include "bigtorch/module/tree.h"

namespace bigtorch {

/// The names of tied parameters, which are those that share their data, with one list for each
/// group.
using TiedGroups = std::vector<std::vector<std::string>>;

/// The names of each group of parameters that share their data, sorted.
[[nodiscard]] inline TiedGroups find_tied_parameters(ModuleRef model) {
  const ModuleTree tree(model);
  TiedGroups result;
  for (const auto& group : detail::tied_groups(tree)) {
    std::vector<std::string> names;
    for (const int i : group) {
      if (tree[i].is_parameter()) names.push_back(tree[i].name);
    }
    if (names.size() > 1) result.push_back(std::move(names));
  }
  return result;
}

/// Makes `target_name` share the data of `source_name`, in a module of any class.
inline void tie_parameters(ModuleRef model, const std::string& source_name,
                           const std::string& target_name) {
  const ModuleTree source = ModuleTree::around(model, source_name, /*with_ties=*/false);
  const ModuleTree target = ModuleTree::around(model, target_name);
  detail::tie(source[source.find_tensor(source_name)], target, target.find_tensor(target_name));
}

/// Ties each group to its first member that has data, or else to its first.
inline void retie_parameters(ModuleRef model, const TiedGroups& tied_params) {
  const auto tensor_named = [&](const std::string& name) {
    const ModuleTree tree = ModuleTree::around(model, name, /*with_ties=*/false);
    return tree[tree.find_tensor(name)].tensor;
  };
  for (std::vector<std::string> names : tied_params) {
    std::stable_partition(names.begin(), names.end(),
                          [&](const std::string& name) { return !tensor_named(name).is_meta(); });
    for (std::size_t i = 1; i < names.size(); ++i) {
      if (!detail::is_tied(tensor_named(names[0]), tensor_named(names[i])))
        tie_parameters(model, names[0], names[i]);
    }
  }
}

}  // namespace bigtorch
