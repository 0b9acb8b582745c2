#pragma once

#include <string>
#include <vector>

#include "bigtorch/offload/counters.h"
#include "bigtorch/plan/device_map.h"

namespace bigtorch {

/// What a load or a dispatch did. Dropping it is harmless: the model keeps its runtime alive.
struct LoadReport {
  /// Where each tensor is kept, or starts if its place follows its use. It can be given to a later
  /// load.
  DeviceMap device_map{};
  /// Weights that are on a device that computes with them, and those fetched for each use.
  std::int64_t resident_bytes = 0;
  std::int64_t streamed_bytes = 0;
  /// The memory that the streamed weights pass through.
  std::int64_t window_bytes = 0;
  /// In the checkpoint, and not in the model.
  std::vector<std::string> unused_keys{};
  /// Not in the checkpoint, and allowed to be missing.
  std::vector<std::string> missing_keys{};
  /// Not in the checkpoint, and kept as the constructor computed them.
  std::vector<std::string> kept_buffers{};
  /// Such as "removed the prefix 'module.'". Empty if the keys matched as they are.
  std::string prefix_change{};
  /// As in Checkpoint: the nested entry that was loaded, and what else the checkpoint holds.
  std::string key{};
  std::vector<std::string> left_out{};

  /// `counters()` gives them as they stand now.
  LiveCounters counters{};
};

}  // namespace bigtorch
