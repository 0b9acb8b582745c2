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
/// Throws an Error, such as CheckpointError or BudgetError, and leaves the model as it was. The one
/// exception: where its old and new weights do not fit together, a read error or a cancel leaves it
/// empty.
BIGTORCH_API LoadReport load_checkpoint_and_dispatch(ModuleRef model,
                                                     const CheckpointLocation& checkpoint,
                                                     const LoadOptions& options = {});

/// Loads without dispatching, so parameters stay trainable. A weight that the map puts on "disk"
/// becomes a meta tensor that remembers its source for dispatch_model.
///
/// `device_map` must be a map, if it is given. By default each tensor stays on its device, and
/// empty ones go to the CPU. Throws Error if it is given `max_memory`, `compute_dtype`, `quantize`
/// or `ranks`.
BIGTORCH_API LoadReport load_checkpoint_in_model(ModuleRef model,
                                                 const CheckpointLocation& checkpoint,
                                                 const LoadOptions& options = {});

/// Options for load_state_dict.
struct StateDictOptions {
  /// Where each tensor goes. Those on "disk", and those not in the map, go to the CPU.
  DeviceMap device_map{};
  /// The dtype for floating-point tensors. It is an error if some of them are the codes of a
  /// quantised weight. Default: the file's.
  std::optional<at::ScalarType> dtype{};
  /// As in CheckpointOptions::key.
  std::optional<std::string> key{};
  /// Is told how far the reading has come, and may cancel it.
  Progress progress{};
  /// As in CheckpointOptions::allow_partial.
  bool allow_partial = false;
  /// As in CheckpointOptions::keep_codes.
  bool keep_codes = false;
  /// As in CheckpointOptions::variant.
  std::string variant{};
  /// As in CheckpointOptions::revision.
  std::string revision{};
  /// As in CheckpointOptions::subfolder.
  std::string subfolder{};
};

/// Reads into memory every tensor that a Checkpoint of the same location would list.
[[nodiscard]] BIGTORCH_API StateDict load_state_dict(const CheckpointLocation& checkpoint,
                                                     const StateDictOptions& options = {});

}  // namespace bigtorch
