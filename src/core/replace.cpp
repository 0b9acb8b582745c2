#include "bigtorch/detail/core/replace.h"

#include <unordered_map>
#include <unordered_set>

#include "bigtorch/detail/core/followers.h"
#include "bigtorch/detail/core/op_context.h"
#include "bigtorch/detail/core/origin.h"

namespace bigtorch::detail {
namespace {

/// Two registered tensors may overlap. If one gets new values while the other is copied elsewhere
/// with the values that it had, they would disagree.
void refuse_stale_overlaps(const ModuleTree& tree, const std::vector<Replacement>& replacements) {
  std::unordered_multimap<const c10::StorageImpl*, int> loaded;
  for (const Replacement& replacement : replacements) {
    const ModuleTree::Node& node = tree[replacement.node];
    if (!replacement.has_new_values || !node.shares_storage) continue;
    require_views_can_follow(node.tensor, node.name);
    if (!node.tensor.is_meta())
      loaded.emplace(node.tensor.storage().unsafeGetStorageImpl(), replacement.node);
  }
  for (const Replacement& replacement : replacements) {
    const ModuleTree::Node& kept = tree[replacement.node];
    if (replacement.has_new_values || shares_storage(kept.tensor, replacement.value)) continue;
    const auto [begin, end] = byte_range(kept.tensor);
    auto [other, last] = loaded.equal_range(kept.tensor.storage().unsafeGetStorageImpl());
    for (; other != last; ++other) {
      const auto [other_begin, other_end] = byte_range(tree[other->second].tensor);
      if (std::max(begin, other_begin) >= std::min(end, other_end)) continue;
      fail<CheckpointError>("'", kept.name, "' is a view of '", tree[other->second].name,
                            "', and the checkpoint lacks it. Keep the view as a plain member, "
                            "without registering it");
    }
  }
}

/// A fused kernel reads its inputs through their data pointers, and on one device.
bool needs_unfused_ops(const std::vector<Replacement>& replacements) {
  std::unordered_set<c10::Device> devices;
  for (const Replacement& replacement : replacements) {
    if (replacement.value.is_meta() || !is_marked(replacement.value)) continue;
    if (!has_data(replacement.value.storage())) return true;
    devices.insert(replacement.value.device());
  }
  return devices.size() > 1;
}

void swap_with_views(const ModuleTree& tree, int index, const at::Tensor& value) {
  swap_group(tree, index, value);
  for (const int i : tree.group(index)) update_views(tree[i].tensor, tree[i].name);
}

}  // namespace

void replace_groups(const ModuleTree& tree, const std::vector<Replacement>& replacements) {
  const OpContextGuard base_weights(nullptr);
  refuse_stale_overlaps(tree, replacements);
  if (tree.script() != nullptr && needs_unfused_ops(replacements)) turn_off_fusion(*tree.script());
  for (const auto& [index, value, has_new_values, must_share] : replacements) {
    const ModuleTree::Node& node = tree[index];
    for (const int i : tree.group(index)) {
      if (tree[i].is_buffer() && (has_new_values || value.is_meta()))
        note_overwrite(tree[i].tensor, value);
    }
    if (node.shares_storage && !shares_storage(node.tensor, value))
      add_old_memory(node.tensor, node.tensor);
    swap_with_views(tree, index, value);
  }
  // Only now that all of the model's tensors have left it can we see who else uses old memory.
  for (const auto& [index, value, has_new_values, must_share] : replacements) {
    at::Tensor way_back;
    for (const int i : tree.group(index)) {
      const at::Tensor memory = update_old_memory(tree[i].tensor, tree[i].name, has_new_values);
      if (!way_back.defined()) way_back = memory;
    }
    if (way_back.defined() && !must_share) swap_with_views(tree, index, way_back);
  }
}

}  // namespace bigtorch::detail
