#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "bigtorch/detail/core/api.h"
#include "bigtorch/detail/core/torch_internals.h"
#include "bigtorch/module/tree.h"

namespace bigtorch {

using TiedGroups = std::vector<std::vector<std::string>>;

namespace detail {

/// Points a stock module's member and registry at `value`. In src/stock_modules.cpp.
BIGTORCH_API void assign_member(torch::nn::Module& module, const std::string& name,
                                const at::Tensor& value);

/// Groups of tied tensors, sorted by name within and between them.
[[nodiscard]] inline std::vector<std::vector<int>> tied_groups(const ModuleTree& tree) {
  const auto by_name = [&](int a, int b) { return tree[a].name < tree[b].name; };
  std::vector<std::vector<int>> groups;
  for (const int owner : tree.owners()) {
    if (tree[owner].next_tied < 0) continue;
    const auto members = tree.group(owner);
    auto& group = groups.emplace_back(members.begin(), members.end());
    std::sort(group.begin(), group.end(), by_name);
  }
  std::sort(groups.begin(), groups.end(),
            [&](const auto& a, const auto& b) { return by_name(a[0], b[0]); });
  return groups;
}

inline void tie(const ModuleTree& tree, int source, int target) {
  if (tree[source].sizes != tree[target].sizes) {
    fail("cannot tie '", tree[target].name, "' of shape ", tree[target].tensor.sizes(), " to '",
         tree[source].name, "' of shape ", tree[source].tensor.sizes());
  }
  for (const int i : tree.group(target)) {
    // The swap reaches handles that we cannot see. A stock module can share the handle itself.
    swap_in(tree[i].tensor, tree[source].tensor);
    if (torch::nn::Module* module = tree[tree[i].parent].module) {
      assign_member(*module, std::string(last_component(tree[i].name)), tree[source].tensor);
    }
  }
}

}  // namespace detail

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
