#pragma once

#include "bigtorch/detail/plan/residency.h"
#include "bigtorch/preview.h"

namespace bigtorch::detail {

/// The figures of a plan, as users see them.
[[nodiscard]] inline PlanPreview preview_of(const ModuleTree& tree, const Residency& plan) {
  PlanPreview preview{device_map_of(tree, plan.placement), plan.budgets, plan.bytes, plan.window};
  for (const int owner : tree.owners())
    (plan.placement[owner].is_disk() ? preview.streamed_bytes : preview.resident_bytes) +=
        tree[owner].bytes();
  for (const WeightCost& cost : plan.streamed) {
    const Placement& place = plan.placement[cost.node];
    if (cost.is_movable && place == cost.device) continue;
    const std::int64_t bytes = tree[cost.node].bytes();
    if (!place.is_disk()) {
      preview.resident_bytes -= bytes;
      preview.streamed_bytes += bytes;
    }
    if (cost.use == Use::kLookup) preview.streamed_table_bytes += bytes;
    if (cost.use == Use::kExpert) preview.streamed_expert_bytes += bytes;
  }
  return preview;
}

}  // namespace bigtorch::detail
