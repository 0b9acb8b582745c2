#pragma once

// accelerate's planners, for callers who want its maps. The "auto" strategy is the library's own.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "bigtorch/detail/core/api.h"
#include "bigtorch/module/sizes.h"
#include "bigtorch/plan/budget.h"
#include "bigtorch/plan/device_map.h"

namespace bigtorch {

/// Options for infer_auto_device_map.
struct InferOptions {
  /// Bytes allowed on each device. Empty: what is free now, less headroom for activations.
  MaxMemory max_memory{};
  /// Classes whose instances stay on one device.
  std::vector<std::string> no_split_module_classes{};
  /// As in SizeOptions::dtype.
  std::optional<at::ScalarType> dtype{};
  /// As in SizeOptions::special_dtypes.
  SpecialDtypes special_dtypes{};
  /// Merges the entries under a module where they agree.
  bool clean_result = true;
  /// Whether buffers will be offloaded too. If not, those of offloaded modules must fit on a GPU
  /// beside its weights, or else `on_warning` is called. The map is the same either way.
  bool offload_buffers = false;
  /// If the next module is too large for a device that is still empty, looks for a later one.
  bool fallback_allocation = false;
  /// Gets the warning that accelerate would print.
  std::function<void(const std::string&)> on_warning{};
};

/// Fills GPUs in order, then the CPU, then disk. Tied tensors share a device. The first GPU and the
/// CPU keep room for the largest layer still to come.
/// Throws BudgetError if a disk budget is given and the model still does not fit.
[[nodiscard]] BIGTORCH_API DeviceMap infer_auto_device_map(ModuleRef model,
                                                           const InferOptions& options = {});

/// Options for get_balanced_memory.
struct BalanceOptions {
  /// As in InferOptions::max_memory.
  MaxMemory max_memory{};
  /// As in InferOptions::no_split_module_classes.
  std::vector<std::string> no_split_module_classes{};
  /// As in SizeOptions::dtype.
  std::optional<at::ScalarType> dtype{};
  /// As in SizeOptions::special_dtypes.
  SpecialDtypes special_dtypes{};
  /// Leaves GPU 0 as empty as possible.
  bool low_zero = false;
};

/// Budgets under which infer_auto_device_map spreads the model evenly over the GPUs.
[[nodiscard]] BIGTORCH_API MaxMemory get_balanced_memory(ModuleRef model,
                                                         const BalanceOptions& options = {});

}  // namespace bigtorch
