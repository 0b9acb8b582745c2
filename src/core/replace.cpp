#include "bigtorch/detail/core/replace.h"

#include "bigtorch/detail/core/origin.h"

namespace bigtorch::detail {

void replace_groups(const ModuleTree& tree, const std::vector<Replacement>& replacements) {
  for (const auto& [node, value, has_new_values] : replacements) {
    for (const int i : tree.group(node)) {
      if (has_new_values && tree[i].is_buffer()) note_overwrite(tree[i].tensor, value);
    }
    swap_group(tree, node, value);
  }
}

}  // namespace bigtorch::detail
