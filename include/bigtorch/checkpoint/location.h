#pragma once

#include <concepts>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <vector>

#include "bigtorch/checkpoint/byte_source.h"

namespace bigtorch {

/// Where a checkpoint is. Callers do not name this type: they pass a path, a source or a list of
/// sources.
class CheckpointLocation {
 public:
  /// One source for each file.
  using Sources = std::vector<std::shared_ptr<const ByteSource>>;

  /// A file, an index, a folder, or a model id in the local Hugging Face cache.
  template <std::convertible_to<std::filesystem::path> Path>
  CheckpointLocation(const Path& path) : path_(static_cast<const std::filesystem::path&>(path)) {}

  /// The bytes of one file. A model that streams from a source keeps it alive.
  template <std::derived_from<ByteSource> Source>
  CheckpointLocation(std::shared_ptr<Source> source) : sources_{std::move(source)} {}

  /// Every shard of a checkpoint, in any order and without its index.
  template <std::derived_from<ByteSource> Source>
  CheckpointLocation(const std::vector<std::shared_ptr<Source>>& shards)
      : sources_(shards.begin(), shards.end()) {}
  /// Every shard of a checkpoint, as a list in braces.
  CheckpointLocation(std::initializer_list<std::shared_ptr<const ByteSource>> shards)
      : sources_(shards) {}

  /// The path or the model id. Empty if the checkpoint is in sources.
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// The sources. Empty if the checkpoint is at a path.
  [[nodiscard]] const Sources& sources() const { return sources_; }

 private:
  std::filesystem::path path_;
  Sources sources_;
};

}  // namespace bigtorch
