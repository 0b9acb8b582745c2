// Opens a checkpoint, wherever it is and however many files it has.

#include "bigtorch/checkpoint/checkpoint.h"

#include "bigtorch/detail/io/unreadable.h"
#include "formats/composite/composite.h"
#include "formats/distributed/distributed.h"
#include "formats/folders/folder.h"
#include "formats/folders/locate.h"
#include "formats/folders/partial.h"
#include "formats/folders/shards.h"
#include "formats/gguf/gguf.h"
#include "formats/nested.h"

namespace bigtorch {
namespace detail {
namespace {

/// A source of the user's. Whatever it throws becomes a CheckpointError that names it.
class UserSource final : public ByteSource {
 public:
  explicit UserSource(FilePtr source)
      : source_(std::move(source)), name_(source_->name()), size_(source_->size()) {}

  void read(std::int64_t offset, std::span<std::byte> out) const override {
    const auto refuse = [&](const char* cause) {
      fail<CheckpointError>("cannot read ", grouped(std::ssize(out)), " bytes at offset ",
                            grouped(offset), " of ", name_, ": ", cause);
    };
    if (out.empty()) return;
    if (offset < 0 || std::ssize(out) > size_ - offset) refuse("they lie past its end");
    try {
      source_->read(offset, out);
    } catch (const std::exception& error) {
      refuse(error.what());
    } catch (...) {
      refuse("its read() threw something that is not a std::exception");
    }
  }
  [[nodiscard]] std::int64_t size() const override { return size_; }
  [[nodiscard]] const std::string& name() const override { return name_; }

 private:
  FilePtr source_;
  std::string name_;
  std::int64_t size_;
};

OpenedCheckpoint narrowed_to_key(OpenedCheckpoint opened, const CheckpointOptions& options) {
  if (!options.key) return opened;
  // Scales may lie in another entry than their codes.
  opened.contents.tensors = mark_composite_weights(std::move(opened.contents.tensors));
  opened.contents = select_entry(opened.contents, options.key, opened.path);
  return opened;
}

OpenedCheckpoint open_one_file(const FilePtr& file, const CheckpointOptions& options) {
  OpenedCheckpoint opened{.path = file->name()};
  if (is_gguf_file(*file)) {
    opened.contents = read_gguf(file, options, opened.shards);
  } else {
    opened.contents = read_whole_tensors(file, options, /*is_indexed=*/false);
    opened.shards.push_back({opened.path, opened.contents.format, file->size()});
  }
  return narrowed_to_key(std::move(opened), options);
}

OpenedCheckpoint open_sources(const std::vector<FilePtr>& sources,
                              const CheckpointOptions& options) {
  if (!options.variant.empty() || !options.revision.empty() || !options.subfolder.empty())
    fail<CheckpointError>("a variant, a revision or a subfolder means nothing for byte sources");
  std::vector<FilePtr> files;
  for (const FilePtr& source : sources) {
    if (!source) fail<CheckpointError>("a source of the checkpoint is null");
    files.push_back(std::make_shared<UserSource>(source));
    if (is_json_file(*files.back()))
      fail<CheckpointError>(source->name(),
                            " is JSON. Give the shards as sources, without an index.");
  }
  OpenedCheckpoint opened =
      files.size() == 1 ? open_one_file(files[0], options) : open_shards(files, options);
  opened.missing_part = shards_missing_by_name(opened.shards);
  return opened;
}

[[noreturn]] void fail_for_part(const OpenedCheckpoint& opened, const char* advice) {
  fail<CheckpointError>(opened.path.string(), " is only a part of a checkpoint: it lacks ",
                        opened.missing_part, ". ", advice);
}

OpenedCheckpoint open_file_or_index(const std::filesystem::path& path,
                                    const CheckpointOptions& options) {
  const auto file = std::make_shared<const File>(path);
  if (is_json_file(*file)) {
    OpenedCheckpoint opened = open_index(path, options);
    opened.missing_part = shards_missing_by_name(opened.shards);
    return opened;
  }
  OpenedCheckpoint opened = open_one_file(file, options);
  if (opened.shards.size() == 1) opened.missing_part = shards_missing_beside(opened.shards[0]);
  return opened;
}

OpenedCheckpoint open_folder(const std::filesystem::path& folder,
                             const CheckpointOptions& options) {
  const std::filesystem::path path = choose_in_folder(folder, options.variant);
  OpenedCheckpoint opened = path == folder
                                ? narrowed_to_key(open_distributed(folder, options), options)
                                : open_file_or_index(path, options);
  // Whoever names a folder means the whole model.
  if (!opened.missing_part.empty() && path.extension() != ".json")
    fail_for_part(opened, "Download the other shards and their index.");
  if (is_there(folder / "adapter_config.json"))
    opened.contents.left_out.emplace_back("the adapter that adapter_config.json describes");
  return opened;
}

OpenedCheckpoint open_path(const std::filesystem::path& named, const CheckpointOptions& options) {
  const std::filesystem::path path = resolve_model_path(named, options);
  const std::filesystem::path folder = is_folder(path) ? path : path.parent_path();
  OpenedCheckpoint opened;
  if (folder == path) {
    opened = open_folder(folder, options);
  } else if (!options.variant.empty()) {
    fail<CheckpointError>(path.string(), " is a file, and only a folder has variants");
  } else if (path.filename() == ".metadata") {
    opened = narrowed_to_key(open_distributed(folder.empty() ? "." : folder, options), options);
  } else {
    opened = open_file_or_index(path, options);
  }
  opened.config_file = folder / "config.json";
  return opened;
}

}  // namespace

OpenedCheckpoint open_checkpoint(const CheckpointLocation& location,
                                 const CheckpointOptions& options) {
  if (location.sources().empty() && location.path().empty())
    fail<CheckpointError>("no checkpoint was given: the path or the list of sources is empty");
  OpenedCheckpoint opened = location.sources().empty() ? open_path(location.path(), options)
                                                       : open_sources(location.sources(), options);
  FileContents& contents = opened.contents;
  // The codes of a weight may lie in one shard, and its scale in the next.
  contents.tensors = mark_composite_weights(std::move(contents.tensors));
  if (!opened.missing_part.empty()) contents.left_out.push_back(opened.missing_part);
  return opened;
}

}  // namespace detail

Checkpoint::Checkpoint(const CheckpointLocation& location, const CheckpointOptions& options) {
  detail::OpenedCheckpoint opened = detail::open_checkpoint(location, options);
  if (!opened.missing_part.empty() && !options.allow_partial) {
    detail::fail_for_part(
        opened, "Name the whole checkpoint, or take this part with the option 'allow_partial'.");
  }
  if (!opened.doubt.empty() && !options.allow_partial) {
    detail::fail<CheckpointError>(opened.path.string(),
                                  " may be only a part of a checkpoint: ", opened.doubt,
                                  ". If none is missing, take it with the option 'allow_partial'.");
  }
  detail::FileContents& contents = opened.contents;
  if (!opened.doubt.empty()) contents.left_out.emplace_back("the chunks of any further ranks");
  if (!contents.entries.empty()) contents = detail::select_entry(contents, {}, opened.path);
  for (const auto& [name, tensor] : contents.tensors) detail::require_readable(tensor);
  if (!options.keep_codes && detail::may_be_quantised(contents.tensors))
    contents.tensors = detail::decode_quantised(contents.tensors, opened);
  path_ = std::move(opened.path);
  shards_ = std::move(opened.shards);
  tensors_ = std::move(contents.tensors);
  metadata_ = std::move(contents.metadata);
  gguf_ = std::move(contents.gguf);
  key_ = std::move(contents.key);
  left_out_ = std::move(contents.left_out);
}

}  // namespace bigtorch
