#pragma once

#include <filesystem>
#include <string>

namespace bigtorch::detail {

/// The file or index that a folder stands for, or the folder itself if it is a distributed
/// checkpoint. Throws CheckpointError, saying what the folder is, if no one file is clearly meant.
[[nodiscard]] std::filesystem::path choose_in_folder(const std::filesystem::path& folder,
                                                     const std::string& variant);

/// Whether files of this name's extension usually hold weights.
[[nodiscard]] bool has_weights_extension(const std::filesystem::path& name);

}  // namespace bigtorch::detail
