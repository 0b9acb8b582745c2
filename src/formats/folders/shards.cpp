#include "formats/folders/shards.h"

#include <algorithm>

#include "bigtorch/detail/io/unreadable.h"
#include "formats/distributed/distributed.h"
#include "formats/folders/folder.h"
#include "formats/folders/index.h"
#include "formats/nested.h"

namespace bigtorch::detail {
namespace {

LazyTensor raw_tensor(const IndexEntry& entry, const FilePtr& file) {
  const std::int64_t bytes = byte_size(entry.sizes, entry.dtype);
  if (file->size() != bytes) {
    fail<CheckpointError>(file->name(), file->size() < bytes ? " is truncated" : " is damaged",
                          ": it has ", grouped(file->size()), " bytes and its index describes ",
                          grouped(bytes));
  }
  return {entry.dtype, {.file = file, .sizes = entry.sizes}};
}

/// Lists the file as a shard of `whole`, and returns its tensors.
LazyTensors add_shard(OpenedCheckpoint& whole, const FilePtr& file, FileContents shard) {
  whole.shards.push_back({file->name(), shard.format, file->size()});
  FileContents& contents = whole.contents;
  contents.key = shard.key;
  contents.metadata.merge(shard.metadata);
  contents.left_out.insert(contents.left_out.end(), shard.left_out.begin(), shard.left_out.end());
  return std::move(shard.tensors);
}

FileContents read_shard(const FilePtr& file, const CheckpointOptions& options, bool is_indexed) {
  return select_entry(read_whole_tensors(file, options, is_indexed), options.key, file->name());
}

/// Adds a shard's tensors to those of the shards before it. Of two copies, neither is trusted.
void join_tensors(LazyTensors& all, const LazyTensors& shard, const std::string& origin) {
  for (const auto& [name, tensor] : shard) {
    if (all.set(name, tensor)) continue;
    all.set(name, unreadable_tensor(text("several shards of ", origin, " hold '", name,
                                         "', and no index says which copy is right")));
  }
}

/// A copy in another file than the index says may be stale.
LazyTensor misplaced(const IndexEntry& entry, const std::filesystem::path& index) {
  return unreadable_tensor(text((index.parent_path() / entry.file).string(), " lacks '", entry.key,
                                "', which ", index.filename().string(), " puts there"));
}

}  // namespace

OpenedCheckpoint open_index(const std::filesystem::path& index, const CheckpointOptions& options) {
  const std::vector<IndexEntry> entries = read_index(index);
  std::map<std::string, const IndexEntry*> files;
  for (const auto& entry : entries) files.try_emplace(entry.file, &entry);
  OpenedCheckpoint whole{.path = index};
  std::map<std::string, LazyTensors> tensors_by_file;
  LazyTensors in_shards;
  for (const auto& [name, entry] : files) {
    const FilePtr file =
        open_listed_file(index.parent_path() / name, index.filename(), files.size());
    tensors_by_file[name] =
        add_shard(whole, file,
                  entry->key.empty() ? FileContents{"raw", {{"", raw_tensor(*entry, file)}}}
                                     : read_shard(file, options, /*is_indexed=*/true));
    if (entry->is_shard) join_tensors(in_shards, tensors_by_file[name], index);
  }
  // The index decides between copies.
  LazyTensors& tensors = whole.contents.tensors;
  for (const auto& entry : entries) {
    const LazyTensor* tensor = tensors_by_file[entry.file].find(entry.key);
    if (tensor == nullptr && entry.is_shard && !in_shards.contains(entry.key)) {
      // The Hub's converter drops a tied tensor from the shards, and leaves it in the index.
      whole.contents.left_out.push_back(entry.name + " (in the index, but in no shard)");
    } else if (!tensors.set(entry.name, tensor != nullptr ? *tensor : misplaced(entry, index))) {
      fail<CheckpointError>(index.string(), " lists '", entry.name, "' twice");
    }
  }
  // What the index omits still belongs to the checkpoint, as it does for transformers.
  for (const auto& [name, tensor] : in_shards) {
    if (!tensors.contains(name)) tensors.set(name, tensor);
  }
  refuse_overwritten_chunks(whole);
  return whole;
}

OpenedCheckpoint open_shards(const std::vector<FilePtr>& files, const CheckpointOptions& options) {
  OpenedCheckpoint whole{.path = files.at(0)->name()};
  for (const FilePtr& file : files) {
    const LazyTensors tensors =
        add_shard(whole, file, read_shard(file, options, /*is_indexed=*/false));
    join_tensors(whole.contents.tensors, tensors, whole.path);
  }
  return whole;
}

}  // namespace bigtorch::detail
