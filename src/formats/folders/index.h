#pragma once

// Shard indexes, as {"weight_map": {NAME: FILE}} or flat, and the index of accelerate's offload
// folder.

#include <filesystem>
#include <string>
#include <vector>

#include "formats/formats.h"

namespace bigtorch::detail {

/// One tensor of an index.
struct IndexEntry {
  std::string name{};
  /// Within the index's folder.
  std::string file{};
  /// Its name in that file. Empty for a raw file, which has this dtype and shape.
  std::string key{};
  at::ScalarType dtype = at::kFloat;
  Shape sizes{};
  /// Whether the file is a shard, all of whose tensors belong to the checkpoint.
  bool is_shard = false;
};

[[nodiscard]] std::vector<IndexEntry> read_index(const std::filesystem::path& path);

/// The files that an index names, or none if it cannot be read.
[[nodiscard]] std::vector<std::string> indexed_shards(const std::filesystem::path& index);

/// Whether a file name is like "model.safetensors.index.json", or "model.bin.index.fp16.json".
[[nodiscard]] inline bool is_shard_index_name(const std::string& name) {
  return name.ends_with(".json") && name.find(".index.") != std::string::npos;
}

}  // namespace bigtorch::detail
