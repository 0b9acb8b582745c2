#pragma once

// Joins the files of one checkpoint.

#include "formats/formats.h"

namespace bigtorch::detail {

/// Opens the files that a shard index or an offload folder's index names.
[[nodiscard]] OpenedCheckpoint open_index(const std::filesystem::path& index,
                                          const CheckpointOptions& options);

/// Joins shards that have no index.
[[nodiscard]] OpenedCheckpoint open_shards(const std::vector<FilePtr>& files,
                                           const CheckpointOptions& options);

}  // namespace bigtorch::detail
