#pragma once

#include <concepts>
#include <filesystem>
#include <utility>

namespace bigtorch {

/// Where a checkpoint is. Callers do not name this type: they pass a path or a string.
class CheckpointLocation {
 public:
  /// A file, an index, a folder, or a model id in the local Hugging Face cache.
  template <std::convertible_to<std::filesystem::path> Path>
  CheckpointLocation(const Path& path) : path_(static_cast<const std::filesystem::path&>(path)) {}

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace bigtorch
