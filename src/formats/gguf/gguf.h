#pragma once

#include "formats/formats.h"

namespace bigtorch::detail {

/// Reads a GGUF model. If `file` is one part of a split model, the others are found beside it by
/// their names. Adds each file to `shards`.
[[nodiscard]] FileContents read_gguf(const FilePtr& file, const CheckpointOptions& options,
                                     std::vector<Checkpoint::Shard>& shards);

/// Whether this is the name of a split model's part, other than its first.
[[nodiscard]] bool is_later_gguf_part(const std::string& name);

}  // namespace bigtorch::detail
