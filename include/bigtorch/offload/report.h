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
  /// The bytes of the tensors that start on the device that computes with them.
  std::int64_t resident_bytes = 0;
  /// The bytes of the weights that start elsewhere, and are fetched when they are used.
  std::int64_t streamed_bytes = 0;
  /// The memory that the streamed weights pass through.
  std::int64_t window_bytes = 0;
  /// The names that are in the checkpoint and not in the model.
  std::vector<std::string> unused_keys{};
  /// The tensors that the checkpoint lacks and that `allow_missing` covers.
  std::vector<std::string> missing_keys{};
  /// The buffers that the checkpoint lacks, which keep the values that the constructor computed.
  std::vector<std::string> kept_buffers{};
  /// How the checkpoint's names were changed to fit, such as "removed the prefix 'module.'". Empty
  /// if they matched as they are.
  std::string prefix_change{};
  /// The nested entry that was loaded, as in Checkpoint::key.
  std::string key{};
  /// What else the checkpoint holds, as in Checkpoint::left_out.
  std::vector<std::string> left_out{};

  /// What streaming has cost. `counters()` gives the figures as they stand now.
  LiveCounters counters{};
};

}  // namespace bigtorch
