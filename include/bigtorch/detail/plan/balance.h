#pragma once

#include <algorithm>
#include <vector>

#include "bigtorch/detail/plan/budgets.h"
#include "bigtorch/plan/infer.h"

namespace bigtorch::detail {

/// The mean size of the modules that hold tensors and have no submodule that does.
[[nodiscard]] inline std::int64_t mean_leaf_size(const ModuleTree& tree,
                                                 const std::vector<std::int64_t>& sizes) {
  const auto counted = nodes_above(tree, tree.owners());
  const auto is_counted_module = [&](int i) { return counted[i] && tree[i].is_module(); };
  std::int64_t total = 0;
  std::int64_t count = 0;
  for (int i = 1; i < tree.size(); ++i) {
    const auto members = tree.members(i);
    if (!is_counted_module(i) || std::any_of(members.begin(), members.end(), is_counted_module)) {
      continue;
    }
    total += sizes[i];
    ++count;
  }
  return total / std::max<std::int64_t>(count, 1);
}

/// The largest among the first instances of each class.
[[nodiscard]] inline std::int64_t no_split_size(const ModuleTree& tree,
                                                const std::vector<std::int64_t>& sizes,
                                                const std::vector<std::string>& classes) {
  std::int64_t largest = 0;
  for (const auto& name : classes) {
    const std::vector<std::string> one{name};
    int i = 1;
    while (i < tree.size() && (sizes[i] == 0 || !tree.has_class(i, one))) ++i;
    if (i < tree.size()) largest = std::max(largest, sizes[i]);
  }
  return largest;
}

[[nodiscard]] inline MaxMemory balance(const ModuleTree& tree, const BalanceOptions& options) {
  MaxMemory budgets = budgets_or_default(options.max_memory);
  std::vector<Placement> gpus;
  for (const auto& [device, bytes] : budgets) {
    if (device.is_accelerator() && bytes > 0) gpus.push_back(device);
  }
  if (gpus.size() < 2) return budgets;

  const auto sizes = node_sizes(tree, options.dtype, options.special_dtypes);
  const std::int64_t slack = std::max(no_split_size(tree, sizes, options.no_split_module_classes),
                                      mean_leaf_size(tree, sizes));
  const std::int64_t share =
      sizes[0] / (std::ssize(gpus) - (options.low_zero ? 1 : 0)) + slack + slack / 4;
  const auto limit = [&](Placement gpu, std::int64_t bytes) {
    budgets.set(gpu, std::clamp<std::int64_t>(bytes, 0, budgets.at(gpu)));
  };
  // The last GPU keeps its whole budget, so that rounding never spills to the CPU.
  std::int64_t left_for_first = sizes[0];
  for (std::size_t i = 1; i < gpus.size(); ++i) {
    if (i + 1 < gpus.size()) limit(gpus[i], share);
    left_for_first -= budgets.at(gpus[i]);
  }
  limit(gpus[0], options.low_zero ? left_for_first : share);
  return budgets;
}

}  // namespace bigtorch::detail
