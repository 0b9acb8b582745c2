#pragma once

// The budgets that a plan works with when the caller gives none.

#include <algorithm>
#include <map>

#include "bigtorch/plan/budget.h"

namespace bigtorch::detail {

/// Leaves room for activations: a tenth of `free` but at least 1 GiB, or half if 1 GiB is more than
/// that.
[[nodiscard]] inline std::int64_t less_headroom(std::int64_t free) {
  return free - std::max(free / 10, std::min(1024 * kMiB, free / 2));
}

using DeviceBytes = std::map<Placement, std::int64_t>;

inline constexpr std::int64_t kNoLimit = std::int64_t{1} << 62;

[[nodiscard]] inline std::int64_t budget_of(const MaxMemory& budgets, Placement device) {
  const ByteSize* bytes = budgets.find(device);
  return bytes == nullptr ? kNoLimit : std::int64_t{*bytes};
}

[[nodiscard]] inline std::int64_t tightest_budget(const MaxMemory& budgets) {
  std::int64_t tightest = kNoLimit;
  for (const auto& [device, bytes] : budgets) {
    if (bytes > 0 && !device.is_disk()) tightest = std::min<std::int64_t>(tightest, bytes);
  }
  return tightest;
}

/// The staging memory of each reader thread. Together they take a sixteenth of the tightest budget.
[[nodiscard]] inline std::int64_t staging_within(const MaxMemory& budgets,
                                                 std::int64_t most = kChunkBytes) {
  const std::int64_t each = std::min({tightest_budget(budgets) / 16 / kReaders, most, kChunkBytes});
  return std::max<std::int64_t>(round_down(each, 64), 16);
}

/// A GPU that other work has filled would fail a load that the remaining devices can carry.
[[nodiscard]] inline bool is_nearly_full(Placement device, std::int64_t free) {
  if (!device.is_accelerator()) return false;
  const std::optional<DeviceMemory> memory = device_memory(device.index());
  return !memory || (!memory->is_host_memory && free <= memory->total / 100);
}

/// The default is what is free now, less headroom. The bytes in `soon_free`, which a reload is
/// about to release, count as free.
[[nodiscard]] inline MaxMemory budgets_or_default(const MaxMemory& max_memory,
                                                  DeviceBytes soon_free = {}) {
  if (!max_memory.empty()) return get_max_memory(max_memory);
  MaxMemory result;
  for (const auto& [device, free] : get_max_memory()) {
    const std::int64_t room = free + soon_free[device];
    if (!is_nearly_full(device, room)) result.set(device, less_headroom(room));
  }
  return result;
}

inline void check_disk_budget(const MaxMemory& budgets, std::int64_t needed) {
  const ByteSize* budget = budgets.find(Placement::disk());
  if (budget != nullptr && needed > *budget) {
    fail<BudgetError>("the model needs ", grouped(needed), " bytes on disk, but the budget is ",
                      grouped(*budget));
  }
}

}  // namespace bigtorch::detail
