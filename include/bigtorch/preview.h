#pragma once

// Planning from a checkpoint's headers alone, with no model.

#include <map>

#include "bigtorch/checkpoint/lazy_tensor.h"
#include "bigtorch/detail/core/api.h"
#include "bigtorch/plan/budget.h"
#include "bigtorch/plan/device_map.h"

namespace bigtorch {

/// The tree that the tensors' dotted names imply, with numbers in order. It has no classes, ties or
/// buffers.
[[nodiscard]] BIGTORCH_API ModuleTree tree_of_names(const LazyTensors& tensors);

struct PlanPreview {
  DeviceMap device_map{};
  MaxMemory max_memory{};
  /// All that the library would hold on each device.
  std::map<Placement, std::int64_t> bytes{};
  std::int64_t window_bytes = 0;
  /// An upper bound: without classes, a table that is read by row counts whole.
  std::int64_t streamed_bytes = 0;
};

/// What the "auto" strategy would do with such a tree. Devices need not be present.
[[nodiscard]] BIGTORCH_API PlanPreview preview_plan(const ModuleTree& tree,
                                                    const MaxMemory& max_memory = {});

}  // namespace bigtorch
