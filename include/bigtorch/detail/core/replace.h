#pragma once

// Gives a model's tensors other data, in place. See Note [Followers].

#include <vector>

#include "bigtorch/detail/core/torch_internals.h"
#include "bigtorch/module/tree.h"

namespace bigtorch::detail {

struct Replacement {
  /// Any node of the tie group.
  int node = -1;
  at::Tensor value{};
  /// False if the tensor keeps its values, and is only moved, cast, offloaded or emptied.
  bool has_new_values = true;
  /// Whether the tensor must end up in the memory of `value`, and not in a copy of it.
  bool must_share = false;
};

/// Gives each tie group its value, and brings along the tensors that view it. If it refuses a
/// replacement, it throws before any change.
BIGTORCH_API void replace_groups(const ModuleTree& tree,
                                 const std::vector<Replacement>& replacements);

/// Swaps a tie group's data and nothing else, for a change that the caller will undo.
inline void swap_group(const ModuleTree& tree, int index, const at::Tensor& value) {
  for (const int member : tree.group(index)) swap_in(tree[member].tensor, value);
}

}  // namespace bigtorch::detail
