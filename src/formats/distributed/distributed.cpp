// The folder of torch.distributed.checkpoint's FileSystemWriter. Each rank writes one or more
// .distcp files, which hold a whole file of torch.save for each chunk, one after another, or else
// one safetensors file for all of them. The file .metadata says which chunk lies where.

#include "formats/distributed/distributed.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "bigtorch/detail/core/names.h"
#include "bigtorch/detail/core/patterns.h"
#include "bigtorch/detail/io/unreadable.h"
#include "formats/distributed/chunks.h"
#include "formats/distributed/metadata.h"
#include "formats/folders/folder.h"
#include "formats/nested.h"

namespace bigtorch::detail {
namespace {

using DistributedItems = std::vector<DistributedItem>;

/// A range of a file, as if it were a file of its own.
class EmbeddedFile final : public ByteSource {
 public:
  EmbeddedFile(FilePtr outer, std::int64_t offset, std::int64_t size)
      : outer_(std::move(outer)),
        offset_(offset),
        size_(size),
        name_(outer_->name() + " at offset " + std::to_string(offset)) {}

  void read(std::int64_t offset, std::span<std::byte> out) const override {
    outer_->read(offset_ + offset, out);
  }
  [[nodiscard]] std::int64_t size() const override { return size_; }
  [[nodiscard]] const std::string& name() const override { return name_; }

  /// The same tensor as a part of the outer file, which can be mapped and read directly.
  [[nodiscard]] LazyTensor in_outer_file(const LazyTensor& tensor) const {
    require_readable(tensor);
    if (tensor.pieces().size() != 1 || tensor.pieces()[0].file.get() != this) return tensor;
    Piece piece = tensor.pieces()[0];
    piece.file = outer_;
    piece.offset += offset_;
    return {tensor.scalar_type(), std::move(piece)};
  }

 private:
  FilePtr outer_;
  std::int64_t offset_;
  std::int64_t size_;
  std::string name_;
};

/// One .distcp file.
class RankFile {
 public:
  explicit RankFile(FilePtr file) : file_(std::move(file)), unclaimed_(file_->size()) {}

  [[nodiscard]] const ByteSource& file() const { return *file_; }

  LazyTensor find(const std::string& name, const StoredChunk& chunk,
                  const CheckpointOptions& options) {
    if (chunk.length > file_->size() - chunk.offset) {
      fail<CheckpointError>(file_->name(), " is truncated: it has ", grouped(file_->size()),
                            " bytes, and a chunk of '", name, "' ends after them");
    }
    // Chunks that shared their bytes could make one large header be parsed over and over.
    if ((unclaimed_ -= chunk.length) < 0)
      fail<CheckpointError>(file_->name(), " is smaller than the chunks that it should hold");
    if (chunk.offset != safetensors_offset_) {
      const auto rest =
          std::make_shared<EmbeddedFile>(file_, chunk.offset, file_->size() - chunk.offset);
      if (safetensors_offset_ >= 0 || !is_safetensors_file(*rest))
        return saved_alone(chunk, options);
      safetensors_offset_ = chunk.offset;
      const FileContents contents = read_safetensors(rest);
      for (const auto& [key, start] : saved_offsets(contents, rest->name())) {
        if (const LazyTensor* tensor = contents.tensors.find(key))
          in_safetensors_.emplace(key, TensorChunk{start, rest->in_outer_file(*tensor)});
      }
    }
    const auto found = in_safetensors_.find(name);
    if (found == in_safetensors_.end() || found->second.start != chunk.start) {
      fail<CheckpointError>(file_->name(), " is damaged, or lacks the chunk of '", name, "' at ",
                            at::IntArrayRef(chunk.start));
    }
    return found->second.values;
  }

 private:
  [[nodiscard]] LazyTensor saved_alone(const StoredChunk& chunk,
                                       const CheckpointOptions& options) const {
    const auto archive = std::make_shared<EmbeddedFile>(file_, chunk.offset, chunk.length);
    const FileContents contents = read_weights_file(archive, options);
    if (contents.tensors.size() != 1)
      fail<CheckpointError>(archive->name(), " holds something else than one tensor");
    return archive->in_outer_file(contents.tensors.begin()->second);
  }

  FilePtr file_;
  std::int64_t unclaimed_;
  /// Where the file's one safetensors part starts, once it has been met.
  std::int64_t safetensors_offset_ = -1;
  std::unordered_map<std::string, TensorChunk> in_safetensors_;
};

/// Finds tensors in the ranks' files, each of which is opened when it is first needed.
class ChunkFinder {
 public:
  ChunkFinder(std::filesystem::path folder, const DistributedItems& items,
              const CheckpointOptions& options)
      : folder_(std::move(folder)), options_(options) {
    for (const DistributedItem& item : items) {
      for (const StoredChunk& chunk : item.chunks) files_.try_emplace(chunk.file);
    }
  }

  LazyTensor tensor_of(const DistributedItem& item) {
    const std::string subject = text("'", item.name, "' in ", folder_.string());
    const auto dtype = find_dtype(&DtypeNames::python, item.dtype);
    if (!dtype)
      return unreadable_tensor(subject + " has a dtype that is not supported: " + item.dtype);
    const auto join_all = [&] {
      std::vector<TensorChunk> chunks;
      for (const StoredChunk& chunk : item.chunks)
        chunks.push_back({chunk.start, values_of_chunk(item.name, chunk, subject)});
      return join_chunks(chunks, *dtype, item.sizes, subject);
    };
    return tensor_or_error(join_all, *dtype, item.sizes);
  }

  [[nodiscard]] std::vector<Checkpoint::Shard> shards() const {
    std::vector<Checkpoint::Shard> shards;
    for (const auto& [name, opened] : files_) {
      if (opened) shards.push_back({opened->file().name(), "distcp", opened->file().size()});
    }
    return shards;
  }

 private:
  LazyTensor values_of_chunk(const std::string& name, const StoredChunk& chunk,
                             const std::string& subject) {
    if (chunk.file.empty())
      fail<CheckpointError>(subject, " has no file for its chunk at ",
                            at::IntArrayRef(chunk.start));
    if (!chunk.transform.empty()) {
      fail<CheckpointError>(subject, " was saved through the extension '", chunk.transform,
                            "', so it cannot be read in place. Save it without extensions.");
    }
    std::optional<RankFile>& file = files_.at(chunk.file);
    if (!file) file.emplace(open_listed_file(folder_ / chunk.file, "the metadata", files_.size()));
    LazyTensor values = file->find(name, chunk, options_);
    if (values.sizes() != at::IntArrayRef(chunk.sizes)) {
      fail<CheckpointError>(subject, " has a chunk of shape ", values.sizes(), " in ", chunk.file,
                            ", where the metadata says ", at::IntArrayRef(chunk.sizes),
                            ". They come from different saves.");
    }
    return values;
  }

  std::filesystem::path folder_;
  const CheckpointOptions& options_;
  std::map<std::string, std::optional<RankFile>> files_;
};

/// A save does not clear its folder, and what an earlier one left would describe the data wrongly.
[[noreturn]] void fail_for_two_saves(const std::filesystem::path& folder, const char* kinds) {
  fail<CheckpointError>(folder.string(), " has both ", kinds,
                        ", which come from different saves. Remove the older ones.");
}

/// ".metadata", or else one file for each rank, as a save without collectives leaves.
std::vector<std::string> metadata_names(const std::filesystem::path& folder,
                                        const std::vector<std::string>& names) {
  std::set<std::string> of_ranks;
  std::size_t rank_count = 0;
  for (const std::string& name : names) {
    const auto data = match_pattern("__*_*.distcp", name);
    if (data) of_ranks.insert(text("__", (*data)[0], ".metadata"));
    if (!match_pattern("__*.metadata", name)) continue;
    of_ranks.insert(name);
    ++rank_count;
  }
  if (is_there(folder / ".metadata")) {
    if (rank_count > 0) fail_for_two_saves(folder, ".metadata and the ranks' own metadata files");
    return {".metadata"};
  }
  if (rank_count == 0) {
    fail<CheckpointError>(folder.string(),
                          " is a distributed checkpoint without its hidden file .metadata. Either "
                          "the save did not finish, or a copy left that file behind.");
  }
  for (std::size_t rank = 0; rank < rank_count; ++rank)
    of_ranks.insert(text("__", rank, ".metadata"));
  return {of_ranks.begin(), of_ranks.end()};
}

DistributedItems read_all_metadata(const std::filesystem::path& folder,
                                   const std::vector<std::string>& names) {
  DistributedItems items;
  std::unordered_map<std::string, std::size_t> positions;
  for (const std::string& name : metadata_names(folder, names)) {
    if (!is_there(folder / name))
      fail<CheckpointError>(folder.string(), " is a distributed checkpoint that lacks ", name);
    for (DistributedItem& item : read_distributed_metadata(File(folder / name))) {
      const auto [position, is_new] = positions.try_emplace(item.name, items.size());
      if (is_new) {
        items.push_back(std::move(item));
      } else {
        auto& chunks = items[position->second].chunks;
        chunks.insert(chunks.end(), item.chunks.begin(), item.chunks.end());
      }
    }
  }
  return items;
}

/// Removes the items that are not tensors and the state of each optimizer, and returns their names.
/// That state is most of a checkpoint's chunks, each of which costs a few reads to open.
std::vector<std::string> drop_all_but_weights(DistributedItems& items,
                                              const std::optional<std::string>& key) {
  // The state of every optimizer in torch.optim has the keys "param_groups" and "state".
  std::set<std::string, std::less<>> optimizers;
  for (const DistributedItem& item : items) {
    const std::size_t end = (item.name + ".").find(".param_groups.");
    if (end != std::string::npos) optimizers.insert(item.name.substr(0, end));
  }
  const auto optimizer_of = [&](const DistributedItem& item) {
    std::string_view name = parent_name(item.name);
    for (; !name.empty(); name = parent_name(name)) {
      const bool is_its_key =
          last_component(name) == "state" || last_component(name) == "param_groups";
      if (is_its_key && optimizers.contains(parent_name(name))) break;
    }
    return std::string(parent_name(name));
  };
  const bool has_weights = std::any_of(items.begin(), items.end(), [&](const auto& item) {
    return item.is_tensor && optimizer_of(item).empty();
  });
  std::set<std::string> dropped;
  std::erase_if(items, [&](const DistributedItem& item) {
    const std::string optimizer = optimizer_of(item);
    const bool is_wanted = optimizer.empty() || !has_weights || (key && is_within(item.name, *key));
    if (!is_wanted) {
      dropped.insert(optimizer);
    } else if (!item.is_tensor) {
      dropped.insert((optimizer.empty() ? item.name : optimizer + ".param_groups") +
                     " (not a tensor)");
    }
    return !is_wanted || !item.is_tensor;
  });
  return {dropped.begin(), dropped.end()};
}

/// How many keys name an entry. It is more than one if a single dict is wrapped around all the
/// others, as "app" is in {"app": {"model": ..., "ema": ...}}.
std::size_t entry_depth(const DistributedItems& items) {
  for (std::size_t depth = 1;; ++depth) {
    const auto is_inside_wrapper = [&](const DistributedItem& item) {
      return item.keys.size() > depth && item.keys[depth - 1] == items[0].keys[depth - 1];
    };
    const auto is_in_inner_dict = [&](const auto& item) { return item.keys.size() > depth + 1; };
    if (!std::all_of(items.begin(), items.end(), is_inside_wrapper) ||
        std::none_of(items.begin(), items.end(), is_in_inner_dict))
      return depth;
  }
}

/// The name of the entry that the item lies in, or "".
std::string entry_of_item(const DistributedItem& item, std::size_t depth) {
  if (item.keys.size() <= depth) return "";
  std::string entry;
  for (std::size_t i = 0; i < depth; ++i) entry = child_name(entry, item.keys[i]);
  return item.name.starts_with(entry + ".") ? entry : "";
}

}  // namespace

bool is_distributed_file_name(const std::string& name) {
  return name.ends_with(".distcp") || is_rank_safetensors_name(name);
}

OpenedCheckpoint open_distributed(const std::filesystem::path& folder,
                                  const CheckpointOptions& options) {
  const std::vector<std::string> names = names_in(folder);
  std::vector<std::string> safetensors;
  std::copy_if(names.begin(), names.end(), std::back_inserter(safetensors),
               is_rank_safetensors_name);
  if (!safetensors.empty()) {
    if (is_there(folder / ".metadata"))
      fail_for_two_saves(folder, ".metadata and safetensors files");
    return open_rank_safetensors(folder, safetensors);
  }

  DistributedItems items = read_all_metadata(folder, names);
  FileContents contents{.format = "torch distributed",
                        .left_out = drop_all_but_weights(items, options.key)};
  if (items.empty()) {
    fail<CheckpointError>(folder.string(), " is a distributed checkpoint of no tensors. It has: ",
                          join(contents.left_out),
                          ". With flatten_state_dict=False, a nested dict is saved as one pickled "
                          "object, which is not read.");
  }
  // The metadata lists tensors rank by rank, but those of one entry must be neighbours.
  std::multimap<std::string, const DistributedItem*> by_entry;
  const std::size_t depth = entry_depth(items);
  for (const DistributedItem& item : items) by_entry.emplace(entry_of_item(item, depth), &item);
  ChunkFinder finder(folder, items, options);
  for (const auto& [entry, item] : by_entry) {
    contents.tensors.set(item->name, finder.tensor_of(*item));
    count_last_tensor_in(contents, entry, /*is_plain=*/true);
  }
  return {.path = folder, .shards = finder.shards(), .contents = std::move(contents)};
}

}  // namespace bigtorch::detail
