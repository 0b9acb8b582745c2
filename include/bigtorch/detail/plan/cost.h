#pragma once

// What a weight costs in memory, and how it is likely to be used.

#include <algorithm>
#include <string>
#include <vector>

#include "bigtorch/detail/core/system.h"
#include "bigtorch/module/tree.h"

namespace bigtorch::detail {

/// Up to this size a tensor is a bias or a norm: it costs more to fetch than to keep.
inline constexpr std::int64_t kSmallBytes = 64 * kKiB;

/// The most that `bytes` take in a window, where direct reads decide the address.
[[nodiscard]] constexpr std::int64_t window_footprint(std::int64_t bytes, bool on_accelerator) {
  const std::int64_t aligned = round_up(bytes, alignment(on_accelerator));
  return aligned + (!on_accelerator && bytes >= kDirectReadBytes ? kPage : 0);
}

/// The same for some rows of a weight, which may start anywhere.
[[nodiscard]] constexpr std::int64_t slice_footprint(std::int64_t bytes, bool on_accelerator) {
  return window_footprint(bytes, on_accelerator) + alignment(on_accelerator);
}

/// In the order in which they deserve to be resident.
enum class Use : std::uint8_t { kEveryPass, kExpert, kLookup };

struct WeightCost {
  int node = 0;
  std::int64_t bytes = 0;
  Use use = Use::kEveryPass;
  /// The expert that it belongs to, or -1.
  int branch = -1;
  /// Ops take one row of it at a time: an embedding table, or stacked experts.
  bool by_row = false;
  /// Window bytes for an op that uses it, and the least with which that op can run at all.
  std::int64_t need = 0;
  std::int64_t least = 0;
  /// It cannot be streamed.
  bool fixed = false;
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

/// Window bytes for the tensors that the same op takes: a bias or statistics, or all the other
/// weights of a recurrent layer.
[[nodiscard]] inline std::int64_t companions(const ModuleTree& tree, int tensor, bool recurrent,
                                             bool on_accelerator) {
  constexpr int kReach = 3;
  const int parent = tree[tensor].parent;
  const int first = recurrent ? parent + 1 : std::max(parent + 1, tensor - kReach);
  const int end = recurrent ? tree[parent].end : std::min(tree[parent].end, tensor + kReach + 1);
  std::int64_t bytes = 0;
  for (int i = first; i < end; ++i) {
    if (i == tensor || tree[i].parent != parent || tree[i].is_module()) continue;
    if (recurrent || tree[i].sizes.size() == 1) {
      bytes += window_footprint(tree[i].bytes(), on_accelerator);
    }
  }
  return bytes;
}

[[nodiscard]] inline WeightCost cost_of(const ModuleTree& tree, int tensor, bool on_accelerator,
                                        const std::vector<std::string>& expert_modules) {
  const auto& node = tree[tensor];
  const std::string& owner = tree[node.parent].class_name;
  const auto group = tree.group(tensor);
  const bool lookup = std::all_of(group.begin(), group.end(), [&](int i) {
    return tree[tree[i].parent].class_name.starts_with("Embedding") && node.sizes.size() == 2 &&
           last_component(tree[i].name) == "weight";
  });
  const bool recurrent =
      owner.starts_with("LSTM") || owner.starts_with("GRU") || owner.starts_with("RNN");

  WeightCost cost{.node = tensor, .bytes = node.bytes()};
  cost.fixed = cost.bytes == 0;
  if (cost.fixed) return cost;
  cost.branch = expert_of(tree, tensor, expert_modules);
  if (cost.branch >= 0) cost.use = Use::kExpert;
  if (lookup) cost.use = Use::kLookup;
  cost.by_row = lookup || (cost.branch == tensor && node.sizes.size() == 3);

  const std::int64_t row =
      slice_footprint(cost.bytes / (node.sizes.empty() ? 1 : node.sizes[0]), on_accelerator);
  const std::int64_t whole = window_footprint(cost.bytes, on_accelerator);
  cost.need = cost.by_row ? row : whole + companions(tree, tensor, recurrent, on_accelerator);
  cost.least = node.sizes.size() == 2 && !recurrent ? std::min(row, cost.need) : cost.need;
  if (on_accelerator) cost.bytes = whole;
  return cost;
}

}  // namespace bigtorch::detail
