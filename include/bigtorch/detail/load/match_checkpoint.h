#pragma once

// The one step of a load that knows about files, formats and key names.

#include <optional>
#include <vector>

#include "bigtorch/checkpoint/location.h"
#include "bigtorch/module/tree.h"
#include "bigtorch/offload/load_options.h"
#include "bigtorch/offload/report.h"

namespace bigtorch::detail {

struct Match {
  /// For each node of the tree, the tensor that fills it. Only the owner of a tie group has one.
  std::vector<std::optional<LazyTensor>> sources{};
  /// Has the lists of keys and the prefix change. The rest is left for the loader to fill in.
  LoadReport report{};
};

/// Opens the checkpoint, chooses its nested entry, applies the rules and pairs its keys with the
/// model's tensors. Throws CheckpointError for every defect that headers can show, and never
/// changes the model.
[[nodiscard]] Match match_checkpoint(const ModuleTree& tree, const CheckpointLocation& location,
                                     const LoadOptions& options);

}  // namespace bigtorch::detail
