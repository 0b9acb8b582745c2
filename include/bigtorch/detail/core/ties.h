#pragma once

// Finds and makes groups of tensors that share their data.

#include <algorithm>
#include <string>
#include <vector>

#include "bigtorch/detail/core/followers.h"
#include "bigtorch/detail/core/replace.h"
#include "bigtorch/detail/core/stock_modules.h"

namespace bigtorch::detail {

/// Groups of tied tensors, sorted by name within and between them.
[[nodiscard]] inline std::vector<std::vector<int>> tied_groups(const ModuleTree& tree) {
  const auto by_name = [&](int a, int b) { return tree[a].name < tree[b].name; };
  std::vector<std::vector<int>> groups;
  for (int owner = 0; owner < tree.size(); ++owner) {
    if (tree[owner].owner != owner || tree[owner].next_tied < 0) continue;
    const auto members = tree.group(owner);
    auto& group = groups.emplace_back(members.begin(), members.end());
    std::sort(group.begin(), group.end(), by_name);
  }
  std::sort(groups.begin(), groups.end(),
            [&](const auto& a, const auto& b) { return by_name(a[0], b[0]); });
  return groups;
}

/// Makes the tensor at `target`, and all that are tied to it, share the data of `source`.
inline void tie(const ModuleTree::Node& source, const ModuleTree& tree, int target) {
  if (source.sizes != tree[target].sizes) {
    fail("cannot tie '", tree[target].name, "' of shape ", tree[target].tensor.sizes(), " to '",
         source.name, "' of shape ", source.tensor.sizes());
  }
  // The swap reaches members that we cannot see. A stock module can share the tensor itself.
  replace_groups(tree, {{.node = target, .value = source.tensor, .must_share = true}});
  for (const int i : tree.group(target)) {
    torch::nn::Module* module = tree[tree[i].parent].module;
    if (module != nullptr &&
        assign_member(*module, std::string(last_component(tree[i].name)), source.tensor))
      pass_followers(tree[i].tensor, source.tensor);
  }
}

}  // namespace bigtorch::detail
