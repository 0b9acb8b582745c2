#pragma once

// The readers of each file format. Each validates all that it returns, and throws CheckpointError.

#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "bigtorch/checkpoint/checkpoint.h"

namespace bigtorch::detail {

inline constexpr std::size_t kMostTensors = 1'000'000;
inline constexpr std::size_t kMostDims = 64;

/// A file on disk, or a source of the user's that stands for one.
using FilePtr = std::shared_ptr<const ByteSource>;

/// The files of a checkpoint that has very many are opened for each read, since a process may hold
/// only about a thousand.
[[nodiscard]] inline File::Hold hold_for_shards(std::size_t count) {
  constexpr std::size_t kMostHeldFiles = 256;
  return count <= kMostHeldFiles ? File::Hold::kIfDescriptorsAllow : File::Hold::kNever;
}

/// A top-level entry of a torch.save file that has tensors in it.
struct NestedEntry {
  std::string name{};
  /// Its tensors' places in the file's list.
  std::size_t first = 0;
  std::size_t count = 0;
  /// Whether it has torch tensors in plain dicts, lists or modules, as a state dict does.
  bool is_plain = false;
  bool is_optimizer = false;
};

struct FileContents {
  std::string format{};
  /// Some may be unreadable: see UnreadableSource.
  LazyTensors tensors{};
  std::map<std::string, std::string> metadata{};
  GgufMetadata gguf{};
  std::vector<NestedEntry> entries{};
  /// As in Checkpoint.
  std::string key{};
  std::vector<std::string> left_out{};
};

[[nodiscard]] FileContents read_safetensors(const FilePtr& file);
[[nodiscard]] FileContents read_torch_zip(const FilePtr& file, const CheckpointOptions& options);
[[nodiscard]] FileContents read_torch_legacy(const FilePtr& file);

/// Tells the format from the content, and calls its reader.
[[nodiscard]] FileContents read_weights_file(const FilePtr& file, const CheckpointOptions& options);

/// GGUF is read apart from the others, since one file may lead to more.
[[nodiscard]] bool is_gguf_file(const ByteSource& file);

/// Whether the file is JSON text, as an index is.
[[nodiscard]] bool is_json_file(const ByteSource& file);

/// All that a location holds, before a nested entry is chosen.
struct OpenedCheckpoint {
  std::filesystem::path path{};
  std::vector<Checkpoint::Shard> shards{};
  FileContents contents{};
  /// If this is only a part of a checkpoint, what it lacks, such as "2 of its 3 shards".
  std::string missing_part{};
  /// Where its config.json would be. Empty for sources of the user's.
  std::filesystem::path config_file{};
  /// The values of each weight that was decoded, so that nested entries that share it agree.
  mutable std::map<const CompositeWeight*, LazyTensor> decoded{};
};

using KeptAsCodes = std::set<const CompositeWeight*>;

/// Whether decode_quantised has anything to look at.
[[nodiscard]] bool may_be_quantised(const LazyTensors& tensors, const KeptAsCodes& kept = {});

/// `tensors`, which are from `opened`, with the values of each quantised weight in the place of its
/// codes and scales. A weight that cannot be decoded stays as it is, and its mark says why. Throws
/// CheckpointError for one that is damaged.
[[nodiscard]] LazyTensors decode_quantised(const LazyTensors& tensors,
                                           const OpenedCheckpoint& opened,
                                           const KeptAsCodes& kept = {});

/// Applies `options.key`, if it is given. Composite weights are marked.
[[nodiscard]] OpenedCheckpoint open_checkpoint(const CheckpointLocation& location,
                                               const CheckpointOptions& options);

/// One tensor of a shard index or of an offload folder's index.
struct IndexEntry {
  std::string name{};
  /// Within the index's folder.
  std::string file{};
  /// Its name in that file. Empty for a raw file, which has this dtype and shape.
  std::string key{};
  at::ScalarType dtype = at::kFloat;
  Shape sizes{};
  /// Whether the file is a shard, all of whose tensors belong to the checkpoint.
  bool is_shard = false;
};

[[nodiscard]] std::vector<IndexEntry> read_index(const std::filesystem::path& path);

/// The files that an index names, or none if it cannot be read.
[[nodiscard]] std::vector<std::string> indexed_shards(const std::filesystem::path& index);

/// Whether a file name is like "model.safetensors.index.json", or "model.bin.index.fp16.json".
[[nodiscard]] inline bool is_shard_index_name(const std::string& name) {
  return name.ends_with(".json") && name.find(".index.") != std::string::npos;
}

/// The file or index that a folder stands for.
[[nodiscard]] std::filesystem::path choose_in_folder(const std::filesystem::path& folder);

}  // namespace bigtorch::detail
