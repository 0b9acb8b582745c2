#pragma once

// The readers of each file format. Each validates all that it returns, and throws CheckpointError.

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "bigtorch/checkpoint/checkpoint.h"

namespace bigtorch::detail {

inline constexpr std::size_t kMostTensors = 1'000'000;
inline constexpr std::size_t kMostDims = 64;

using FilePtr = std::shared_ptr<const File>;

struct FileContents {
  std::string format{};
  LazyTensors tensors{};
  std::map<std::string, std::string> metadata{};
  GgufMetadata gguf{};
};

[[nodiscard]] FileContents read_safetensors(const FilePtr& file);
[[nodiscard]] FileContents read_torch_zip(const FilePtr& file, const CheckpointOptions& options);
[[nodiscard]] FileContents read_torch_legacy(const FilePtr& file, const CheckpointOptions& options);

/// One tensor of a shard index or of an offload folder's index.
struct IndexEntry {
  std::string name{};
  /// Within the index's folder.
  std::string file{};
  /// Its name in that file. Empty for a raw file, which has this dtype and shape.
  std::string key{};
  at::ScalarType dtype = at::kFloat;
  Shape sizes{};
};

[[nodiscard]] std::vector<IndexEntry> read_index(const std::filesystem::path& path);

/// The file or index that a folder stands for.
[[nodiscard]] std::filesystem::path choose_in_folder(const std::filesystem::path& folder);

}  // namespace bigtorch::detail
