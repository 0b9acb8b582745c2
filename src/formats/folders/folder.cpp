#include "formats/folders/folder.h"

#include <algorithm>
#include <iomanip>

namespace bigtorch::detail {

bool is_there(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

bool is_folder(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

std::vector<std::string> names_in(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error))
    names.push_back(entry.path().filename());
  if (error) fail<CheckpointError>("cannot list ", folder.string(), ": ", error.message());
  std::sort(names.begin(), names.end());
  return names;
}

std::string confined(const std::string& name, const std::string& origin) {
  const std::filesystem::path path(name);
  const bool climbs = std::find(path.begin(), path.end(), "..") != path.end();
  if (name.empty() || path.is_absolute() || climbs || name.find('\0') != std::string::npos)
    fail<CheckpointError>(origin, " names '", name, "', which is outside its folder");
  return path.lexically_normal();
}

std::string shard_suffix(std::size_t number, std::size_t count) {
  return text('-', std::setfill('0'), std::setw(5), number, "-of-", std::setw(5), count);
}

FilePtr open_listed_file(const std::filesystem::path& path, const std::string& lister,
                         std::size_t file_count) {
  constexpr std::size_t kMostHeldFiles = 256;
  if (std::error_code error; !std::filesystem::exists(path, error) && !error)
    fail<CheckpointError>(path.string(), " is missing, though ", lister,
                          " lists it. Download or copy it too.");
  return std::make_shared<const File>(
      path, file_count <= kMostHeldFiles ? File::Hold::kIfDescriptorsAllow : File::Hold::kNever);
}

}  // namespace bigtorch::detail
