#pragma once

// What a weight costs in memory, and how it is likely to be used.

#include <algorithm>
#include <string>
#include <vector>

#include "bigtorch/detail/plan/footprint.h"
#include "bigtorch/detail/weight/shares.h"
#include "bigtorch/module/tree.h"
#include "bigtorch/placement.h"

namespace bigtorch::detail {

/// Up to this size a tensor is a bias or a norm: it costs more to fetch than to keep.
inline constexpr std::int64_t kSmallBytes = 64 * kKiB;

/// In the order in which they deserve to be resident.
enum class Use : std::uint8_t { kEveryPass, kExpert, kLookup };

struct WeightCost {
  int node = 0;
  int module = 0;
  /// What it takes when it is resident on the main device.
  std::int64_t bytes = 0;
  Use use = Use::kEveryPass;
  /// The node of the expert that it belongs to, or -1.
  int expert = -1;
  /// Ops take one index of its first dimension at a time: an embedding, or stacked experts.
  bool by_row = false;
  /// The window that lets an op on it run whole, and the least with which that op runs at all.
  std::int64_t need = 0;
  std::int64_t least = 0;
  /// Its footprint in a window.
  std::int64_t whole = 0;
  /// Whether ops on it can go by blocks of rows.
  bool divisible = false;
  /// It cannot be streamed.
  bool fixed = false;
  /// For a streamed weight: the device that computes with it, and whether it may come to stay
  /// there.
  Placement device{};
  bool follows_use = false;
  /// Whether its place in the plan is only where it starts, since it can be read again from a file.
  bool is_movable = false;
  /// If this is set, the sizes above are those of this rank's share. See Note [Shares].
  SharesPtr shares{};
};

/// The node under an "experts" module that holds this tensor, or -1.
[[nodiscard]] inline int expert_of(const ModuleTree& tree, int tensor,
                                   const std::vector<std::string>& expert_modules) {
  for (int node = tensor; node > 0; node = tree[node].parent) {
    const std::string_view name = last_component(tree[tree[node].parent].name);
    if (std::count(expert_modules.begin(), expert_modules.end(), name) > 0) return node;
    const bool is_stack = std::count(expert_modules.begin(), expert_modules.end(),
                                     last_component(tree[node].name)) > 0;
    if (node == tensor && is_stack) return node;
  }
  return -1;
}

/// A class's name is only a hint for the plan: a wrong guess changes no result.
[[nodiscard]] inline bool is_recurrent(const ModuleTree& tree, int tensor) {
  const std::string& owner = tree[tree[tensor].parent].class_name;
  return owner.starts_with("LSTM") || owner.starts_with("GRU") || owner.starts_with("RNN");
}

/// Whether the tensor's layer hands all its weights to one op.
[[nodiscard]] inline bool goes_with_all_siblings(const ModuleTree& tree, int tensor) {
  return is_recurrent(tree, tensor) || tree[tree[tensor].parent].class_name.ends_with("Norm");
}

/// Visits the tensors that an op is likely to take with this one. Unless that is all its siblings,
/// they are the near ones that hold one value for each channel, such as a bias, statistics or the
/// scale of a weight norm.
template <class Visit>
void for_each_companion(const ModuleTree& tree, int tensor, const Visit& visit) {
  const bool all = goes_with_all_siblings(tree, tensor);
  constexpr int kReach = 3;
  const int parent = tree[tensor].parent;
  const int first = all ? parent + 1 : std::max(parent + 1, tensor - kReach);
  const int end = all ? tree[parent].end : std::min(tree[parent].end, tensor + kReach + 1);
  for (int i = first; i < end; ++i) {
    if (i == tensor || tree[i].parent != parent || tree[i].is_module()) continue;
    const Shape& sizes = tree[i].sizes;
    if (all || std::count(sizes.begin(), sizes.end(), 1) + 1 >= std::ssize(sizes)) visit(tree[i]);
  }
}

/// The elements that an op on it is likely to take, with the gaps that align them on any device.
[[nodiscard]] inline std::int64_t op_elements(const ModuleTree& tree, int tensor) {
  std::int64_t elements = c10::multiply_integers(tree[tensor].sizes);
  for_each_companion(tree, tensor, [&](const ModuleTree::Node& other) {
    elements += round_up(c10::multiply_integers(other.sizes), alignment(/*on_accelerator=*/true));
  });
  return elements;
}

/// The window that any one of a packed weight's `slices` needs. Unless its rows stand alone, they
/// may differ in type and come in runs, such as heads, of which a small block may straddle two.
[[nodiscard]] inline std::int64_t packed_slice_footprint(const StoredWeight& weight,
                                                         std::int64_t slices, bool on_accelerator) {
  constexpr std::int64_t kSamples = 16;
  const std::int64_t rows = std::max<std::int64_t>(weight.all_rows().end / slices, 1);
  if (weight.codec->rows_stand_alone()) return footprint(weight, {0, rows}, on_accelerator);
  std::int64_t most = 0;
  for (std::int64_t i = 0; i <= kSamples; ++i) {
    const std::int64_t first = (weight.all_rows().end - rows) * i / kSamples / rows * rows;
    most = std::max(most, footprint(weight, {first, first + rows}, on_accelerator));
  }
  return rows == 1 ? 2 * most : most;
}

/// `stored` is null in a plan from a checkpoint's names, where every weight is plain.
[[nodiscard]] inline WeightCost cost_of(const ModuleTree& tree, int tensor,
                                        const StoredWeight* stored, bool on_accelerator,
                                        const std::vector<std::string>& expert_modules) {
  const auto& node = tree[tensor];
  WeightCost cost{.node = tensor,
                  .module = node.parent,
                  .bytes = stored != nullptr ? stored->bytes() : node.bytes()};
  if (cost.bytes == 0) return cost;
  const auto group = tree.group(tensor);
  const auto is_table = [&](int i) {
    return tree[tree[i].parent].class_name.starts_with("Embedding") &&
           last_component(tree[i].name) == "weight";
  };
  // An exported program has no class for a module that only holds a tie.
  const bool lookup = node.sizes.size() == 2 && std::ranges::any_of(group, is_table) &&
                      std::ranges::all_of(group, [&](int i) {
                        return is_table(i) || tree[tree[i].parent].class_name == "Module";
                      });
  cost.expert = expert_of(tree, tensor, expert_modules);
  if (cost.expert >= 0) cost.use = Use::kExpert;
  if (lookup) cost.use = Use::kLookup;
  cost.by_row = lookup || (cost.expert == tensor && node.sizes.size() == 3);

  const std::int64_t slices = node.sizes.empty() ? 1 : node.sizes[0];
  std::int64_t slice = footprint(cost.bytes / slices, on_accelerator, /*whole=*/false);
  cost.whole = footprint(cost.bytes, on_accelerator);
  if (stored != nullptr && stored->is_packed()) {
    slice = packed_slice_footprint(*stored, slices, on_accelerator);
    cost.whole = footprint(*stored, stored->all_rows(), on_accelerator);
  }
  if (on_accelerator) cost.bytes = cost.whole;
  cost.need = cost.whole;
  for_each_companion(tree, tensor, [&](const ModuleTree::Node& other) {
    cost.need += footprint(other.bytes(), on_accelerator);
  });
  cost.divisible = node.sizes.size() == 2 && !goes_with_all_siblings(tree, tensor);
  if (cost.by_row) cost.need = slice;
  cost.least = cost.divisible ? std::min(slice, cost.need) : cost.need;
  return cost;
}

/// From the cost of a whole weight to that of this rank's share of it.
[[nodiscard]] inline WeightCost cost_of_share(WeightCost cost, const SharesPtr& shares,
                                              bool on_accelerator) {
  const std::int64_t companions = cost.by_row ? 0 : cost.need - cost.whole;
  cost.whole = cost.need = 0;
  for (const RowRange& rows : shares->own) {
    const std::int64_t bytes = footprint(shares->stored, rows, on_accelerator);
    cost.whole += bytes;
    cost.need = std::max(cost.need, bytes + companions);
  }
  cost.bytes = on_accelerator ? cost.whole : shares->own_bytes();
  cost.least = std::min(cost.least, cost.need);
  cost.shares = shares;
  return cost;
}

/// The memory in which an op decodes a weight to values of that dtype. A whole block of values may
/// be larger than all its stored bytes, so it takes no more than an eighth of a tight budget.
[[nodiscard]] inline std::int64_t decoding_need(const ModuleTree& tree, const WeightCost& cost,
                                                at::ScalarType dtype, std::int64_t budget) {
  const auto& node = tree[cost.node];
  const std::int64_t whole = op_elements(tree, cost.node) * dtype_byte_size(dtype);
  if (!cost.divisible && !cost.by_row) return decoding_footprint(whole);
  const std::int64_t rows = byte_size({4, node.sizes.back()}, dtype);
  const std::int64_t slice = byte_size(at::IntArrayRef(node.sizes).slice(1), dtype);
  const std::int64_t block = std::max(slice, std::min(whole, kDecodedBlockBytes));
  return decoding_footprint(std::min(block, std::max(rows, budget / 8)));
}

}  // namespace bigtorch::detail
