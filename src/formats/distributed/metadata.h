#pragma once

// The .metadata file of a distributed checkpoint: a pickle of the classes in
// torch/distributed/checkpoint/metadata.py, which says where each chunk of each tensor lies.

#include <optional>
#include <string>
#include <vector>

#include "formats/formats.h"

namespace bigtorch::detail {

struct StoredChunk {
  Shape start{};
  Shape sizes{};
  /// Within the checkpoint's folder. Empty if the metadata gives the chunk no place.
  std::string file{};
  std::int64_t offset = 0;
  std::int64_t length = 0;
  /// The first extension that has changed its bytes, such as "stream.zstd/1", or "".
  std::string transform{};
};

/// One value of the state dict that was saved.
struct DistributedItem {
  std::string name{};
  /// The first few keys that led to it through nested dicts. The name is all of them, with dots.
  std::vector<std::string> keys{};
  /// False for any other Python object, such as a count of steps.
  bool is_tensor = false;
  /// As Python spells it.
  std::string dtype{};
  Shape sizes{};
  /// Without the empty ones.
  std::vector<StoredChunk> chunks{};
};

[[nodiscard]] std::vector<DistributedItem> read_distributed_metadata(const ByteSource& file);

}  // namespace bigtorch::detail
