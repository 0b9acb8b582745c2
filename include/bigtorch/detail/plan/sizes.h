#pragma once

// The sizes of a module tree's nodes, and the layers that a planner cannot split.

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "bigtorch/module/tree.h"

namespace bigtorch::detail {

/// Bytes under each node. A tied tensor counts under its first name.
[[nodiscard]] inline std::vector<std::int64_t> node_sizes(
    const ModuleTree& tree, std::optional<at::ScalarType> dtype = {},
    const std::map<std::string, at::ScalarType>& special_dtypes = {}, bool buffers_only = false) {
  std::vector<std::int64_t> sizes(tree.size());
  for (int i = tree.size() - 1; i > 0; --i) {
    const auto& node = tree[i];
    if (node.owner == i && (node.is_buffer() || !buffers_only)) {
      sizes[i] = node.bytes();
      if (const auto special = special_dtypes.find(node.name); special != special_dtypes.end()) {
        sizes[i] = byte_size(node.sizes, special->second);
      } else if (dtype && c10::isFloatingType(node.dtype)) {
        sizes[i] = std::min(sizes[i], byte_size(node.sizes, *dtype));
      }
    }
    sizes[node.parent] += sizes[i];
  }
  return sizes;
}

/// Whether each node is one of `tensors` or lies above one.
[[nodiscard]] inline std::vector<bool> nodes_above(const ModuleTree& tree,
                                                   const std::vector<int>& tensors) {
  std::vector<bool> above(tree.size());
  for (const int tensor : tensors) {
    for (int i = tensor; i >= 0 && !above[i]; i = tree[i].parent) above[i] = true;
  }
  return above;
}

/// A planner may place the members of such a module apart.
[[nodiscard]] inline bool is_splittable(const ModuleTree& tree, int index,
                                        const std::vector<std::string>& no_split) {
  int member = index + 1;
  while (member < tree[index].end && !tree[member].is_module()) ++member;
  return member < tree[index].end && !tree.has_class(index, no_split);
}

/// What cannot be split, in order: leaf and no-split modules, and the root's own tensors.
[[nodiscard]] inline std::vector<int> layers_of(const ModuleTree& tree,
                                                const std::vector<std::string>& no_split) {
  std::vector<int> layers;
  for (int i = 1; i < tree.size();) {
    if (is_splittable(tree, i, no_split)) {
      ++i;
      continue;
    }
    if (tree[i].is_module() || tree[i].parent == 0) layers.push_back(i);
    i = tree[i].end;
  }
  return layers;
}

}  // namespace bigtorch::detail
