#pragma once

// Planning without reading any weight, from a checkpoint's headers with or without a model.

#include <map>

#include "bigtorch/checkpoint/lazy_tensor.h"
#include "bigtorch/checkpoint/location.h"
#include "bigtorch/detail/core/api.h"
#include "bigtorch/offload/load_options.h"
#include "bigtorch/plan/budget.h"
#include "bigtorch/plan/device_map.h"

namespace bigtorch {

/// Returns the tree that the tensors' dotted names imply, with numbered children in order. It has
/// no classes, ties or buffers.
[[nodiscard]] BIGTORCH_API ModuleTree tree_of_names(const LazyTensors& tensors);

/// What a load would do. All sizes are in bytes.
struct PlanPreview {
  /// Where each tensor would be kept, or would start if its place follows its use.
  DeviceMap device_map{};
  /// The budgets that the plan was made for.
  MaxMemory max_memory{};
  /// All that the library would hold on each device.
  std::map<Placement, std::int64_t> bytes{};
  /// The memory that the streamed weights would pass through.
  std::int64_t window_bytes = 0;
  /// The weights that start away from the device that computes with them.
  std::int64_t streamed_bytes = 0;
  /// The part of `streamed_bytes` that is embedding tables, which are read by row. A tree without
  /// classes has none.
  std::int64_t streamed_table_bytes = 0;
  /// The part of `streamed_bytes` that is experts, which are read when a token uses them.
  std::int64_t streamed_expert_bytes = 0;
  /// The tensors that start on the device that computes with them.
  std::int64_t resident_bytes = 0;
};

/// Returns what the "auto" strategy would do with such a tree. The devices need not be present.
[[nodiscard]] BIGTORCH_API PlanPreview preview_plan(const ModuleTree& tree,
                                                    const MaxMemory& max_memory = {});

/// Returns what load_checkpoint_and_dispatch would do. The model is left as it is.
[[nodiscard]] BIGTORCH_API PlanPreview preview_load(ModuleRef model,
                                                    const CheckpointLocation& checkpoint,
                                                    const LoadOptions& options = {});

}  // namespace bigtorch
