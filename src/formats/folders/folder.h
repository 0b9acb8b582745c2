#pragma once

// The files of a checkpoint's folder.

#include <filesystem>
#include <string>
#include <vector>

#include "formats/formats.h"

namespace bigtorch::detail {

/// A dangling link counts, so that the error from opening it names it.
[[nodiscard]] bool is_there(const std::filesystem::path& path);

[[nodiscard]] bool is_folder(const std::filesystem::path& path);

/// The names in a folder, sorted. Throws CheckpointError if it cannot be listed.
[[nodiscard]] std::vector<std::string> names_in(const std::filesystem::path& folder);

/// Returns a file name that `origin` gives, without any "./". Throws CheckpointError if it leads
/// out of the folder. It judges the name as written, so that the hub cache's links are fine.
[[nodiscard]] std::string confined(const std::string& name, const std::string& origin);

/// "-00002-of-00005", with which the name of a shard ends before its extension.
[[nodiscard]] std::string shard_suffix(std::size_t number, std::size_t count);

/// Opens one of a checkpoint's `file_count` files, which `lister` names. If they are very many, it
/// is opened again for each read, since a process may hold only about a thousand.
[[nodiscard]] FilePtr open_listed_file(const std::filesystem::path& path, const std::string& lister,
                                       std::size_t file_count);

}  // namespace bigtorch::detail
