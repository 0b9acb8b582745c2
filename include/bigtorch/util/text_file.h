#pragma once

#include <filesystem>
#include <string>

#include "bigtorch/detail/core/api.h"

namespace bigtorch {

/// The text of a file as UTF-8, whether it was saved so, with a byte order mark, or as UTF-16.
/// Throws CheckpointError past 256 MiB.
[[nodiscard]] BIGTORCH_API std::string read_text_file(const std::filesystem::path& path);

}  // namespace bigtorch
