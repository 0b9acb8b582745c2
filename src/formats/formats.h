#pragma once

// Opening a checkpoint takes these steps, which checkpoint.cpp calls in order. Each validates all
// that it returns, and throws CheckpointError.
//
//   From a name to a folder or file     folders/hub_cache, folders/locate
//   From one file to its tensors        detect, then safetensors, gguf/ or pytorch/
//   From several files to one list      folders/shards or distributed/, then folders/partial
//   The entry that has the weights      nested
//   Weights stored as several tensors   composite/

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "bigtorch/checkpoint/checkpoint.h"

namespace bigtorch::detail {

inline constexpr std::size_t kMostTensors = 1'000'000;
inline constexpr std::size_t kMostDims = 64;

/// Throws CheckpointError if `origin` lists too many tensors.
inline void check_tensor_count(std::size_t count, const std::string& origin) {
  if (count > kMostTensors)
    fail<CheckpointError>(origin, " lists more than ", grouped(kMostTensors), " tensors");
}

/// A file on disk, or a source of the user's that stands for one.
using FilePtr = std::shared_ptr<const ByteSource>;

/// A dict or other object, at the top of a nested checkpoint, that has tensors in it.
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
[[nodiscard]] FileContents read_torch_tar(const FilePtr& file);

/// Tells the format from the content, and calls its reader.
[[nodiscard]] FileContents read_weights_file(const FilePtr& file, const CheckpointOptions& options);

[[nodiscard]] bool is_safetensors_file(const ByteSource& file);

/// GGUF is read apart from the others, since one file may lead to more.
[[nodiscard]] bool is_gguf_file(const ByteSource& file);

/// Whether the file is JSON text, as an index is.
[[nodiscard]] bool is_json_file(const ByteSource& file);

/// For a file that has text, such as a server's error, where weights or an index should be.
[[noreturn]] void fail_for_text(const std::string& name, std::string_view text);

/// All that a location holds, before a nested entry is chosen.
struct OpenedCheckpoint {
  std::filesystem::path path{};
  std::vector<Checkpoint::Shard> shards{};
  FileContents contents{};
  /// If this is only a part of a checkpoint, what it lacks, such as "2 of its 3 shards".
  std::string missing_part{};
  /// If its files cannot show that it is whole, why not. Only a model's shapes can then show it.
  std::string doubt{};
  /// Where its config.json would be. Empty for sources of the user's.
  std::filesystem::path config_file{};
  /// The values of each weight that was decoded or computed, so that nested entries that share it
  /// agree.
  mutable std::map<const CompositeWeight*, LazyTensor> decoded{};
};

/// Applies `options.key`, if it is given. Composite weights are marked.
[[nodiscard]] OpenedCheckpoint open_checkpoint(const CheckpointLocation& location,
                                               const CheckpointOptions& options);

}  // namespace bigtorch::detail
