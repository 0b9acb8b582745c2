#pragma once

// Tells a part of a checkpoint from the whole.

#include <filesystem>
#include <string>
#include <vector>

#include "formats/formats.h"

namespace bigtorch::detail {

/// The name of an index in the file's folder that lists it beside other files, or "".
[[nodiscard]] std::string index_that_lists(const std::filesystem::path& file);

/// Whether it is a name such as "model-00002-of-00005.safetensors".
[[nodiscard]] bool is_numbered_shard(const std::string& name);

/// If the names of these shards show that there are more, says which are not here. Else "".
[[nodiscard]] std::string shards_missing_by_name(const std::vector<Checkpoint::Shard>& shards);

/// The same for one file, going by the index or the other ranks' files in its folder too.
[[nodiscard]] std::string shards_missing_beside(const Checkpoint::Shard& file);

}  // namespace bigtorch::detail
