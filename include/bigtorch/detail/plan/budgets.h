#pragma once

// The budgets that a plan works with when the caller gives none.

#include <algorithm>
#include <map>

#include "bigtorch/plan/budget.h"

namespace bigtorch::detail {

/// Leaves a tenth for activations, and at least 1 GiB or half.
[[nodiscard]] inline std::int64_t less_headroom(std::int64_t free) {
  return free - std::max(free / 10, std::min(1024 * kMiB, free / 2));
}

using DeviceBytes = std::map<Placement, std::int64_t>;

/// `soon_free` counts as free already.
[[nodiscard]] inline MaxMemory budgets_or_default(const MaxMemory& max_memory,
                                                  DeviceBytes soon_free = {}) {
  if (!max_memory.empty()) return get_max_memory(max_memory);
  MaxMemory result;
  for (const auto& [device, free] : get_max_memory())
    result.set(device, less_headroom(free + soon_free[device]));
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
