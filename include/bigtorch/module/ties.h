#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "bigtorch/detail/core/ties.h"
#include "bigtorch/module/tree.h"

namespace bigtorch {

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
  const ModuleTree tree(model);
  detail::tie(tree, tree.find_tensor(source_name), tree.find_tensor(target_name));
}

/// Ties each group to its first member that has data, or else to its first.
inline void retie_parameters(ModuleRef model, const TiedGroups& tied_params) {
  const ModuleTree tree(model);
  for (const auto& names : tied_params) {
    std::vector<int> group;
    group.reserve(names.size());
    for (const auto& name : names) group.push_back(tree.find_tensor(name));
    std::stable_partition(group.begin(), group.end(),
                          [&](int i) { return !tree[i].tensor.is_meta(); });
    for (std::size_t i = 1; i < group.size(); ++i) detail::tie(tree, group[0], group[i]);
  }
}

}  // namespace bigtorch
