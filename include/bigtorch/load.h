#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "bigtorch/checkpoint/checkpoint.h"
#include "bigtorch/checkpoint/location.h"
#include "bigtorch/detail/core/api.h"
#include "bigtorch/module/tensors.h"
#include "bigtorch/offload/load_options.h"
#include "bigtorch/offload/report.h"

namespace bigtorch {

/// Plans where each weight lives, loads the resident ones, and streams the rest from the checkpoint
/// itself whenever the model uses them. Freezes the parameters.
///
/// Throws CheckpointError or BudgetError, and leaves the model as it was. The one exception: where
/// its old and new weights do not fit together, a read error or a cancel leaves it empty.
BIGTORCH_API LoadReport load_checkpoint_and_dispatch(ModuleRef model,
                                                     const CheckpointLocation& checkpoint,
                                                     const LoadOptions& options = {});

/// Loads without dispatching: parameters stay trainable, and disk entries become meta tensors that
/// remember their source for dispatch_model. `device_map` must be a map, if given; by default each
/// tensor stays on its device and empty ones go to the CPU. The options that plan are not used.
BIGTORCH_API LoadReport load_checkpoint_in_model(ModuleRef model,
                                                 const CheckpointLocation& checkpoint,
                                                 const LoadOptions& options = {});

struct StateDictOptions {
  /// Tensors on "disk", or not in the map, go to the CPU.
  DeviceMap device_map{};
  /// For floating-point tensors, and an error if some are codes. Default: the file's.
  std::optional<at::ScalarType> dtype{};
  /// As in CheckpointOptions.
  std::optional<std::string> key{};
  Progress progress{};
  /// As in CheckpointOptions.
  bool allow_partial = false;
  /// As in CheckpointOptions.
  bool keep_codes = false;
  /// As in CheckpointOptions.
  std::string variant{};
  /// As in CheckpointOptions.
  std::string revision{};
  /// As in CheckpointOptions.
  std::string subfolder{};
};

/// Reads into memory every tensor that a Checkpoint of the same location would list.
[[nodiscard]] BIGTORCH_API StateDict load_state_dict(const CheckpointLocation& checkpoint,
                                                     const StateDictOptions& options = {});

}  // namespace bigtorch
