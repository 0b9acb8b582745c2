// Opens a checkpoint: tells each file's format from its content, and joins shards by their index.

#include "bigtorch/checkpoint/checkpoint.h"

#include <set>

#include "bigtorch/plan/budget.h"
#include "formats/formats.h"
#include "formats/gguf.h"

namespace bigtorch {
namespace detail {
namespace {

/// More files than this are opened for each read, since a process may hold only about a thousand.
constexpr std::size_t kMostHeldFiles = 256;

std::string head_of(const File& file) {
  return file.read_string(0, std::min<std::int64_t>(file.size(), 256));
}

/// The start of a text file, without a byte order mark, white space or UTF-16's zeros.
std::string text_start(std::string head) {
  std::erase(head, '\0');
  return head.substr(std::min(head.find_first_not_of("\xEF\xBB\xBF\xFF\xFE \t\r\n"), head.size()));
}

bool is_safetensors(const std::string& head) {
  // Any real length ends in four zero bytes, which no text has. An absurd one is refused as such.
  return head.size() > 8 && head[8] == '{' &&
         (head.compare(4, 4, std::string(4, '\0')) == 0 || !text_start(head).starts_with('{'));
}

FileContents read_weights_file(const FilePtr& file, const CheckpointOptions& options) {
  const std::string head = head_of(*file);
  const std::string& name = file->name();
  if (is_safetensors(head)) return read_safetensors(file);
  if (head.starts_with("PK\3\4")) return read_torch_zip(file, options);
  // torch's magic number, as pickle protocols from 2 and below 2 write it.
  for (const char* magic :
       {"\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19", "L119547037146038801333356L"}) {
    if (head.find(magic) < 16) return read_torch_legacy(file, options);
  }
  const std::string start = text_start(head);
  if (head.empty()) fail<CheckpointError>(name, " is empty. Download it again.");
  if (start.starts_with("version https://git-lfs"))
    fail<CheckpointError>(name, " is a Git LFS pointer, not the weights. Run 'git lfs pull'.");
  if (start.starts_with('<') && head.find('\0') == std::string::npos)
    fail<CheckpointError>(name, " is an HTML page, not the weights. Download the raw file.");
  if (head.starts_with("GGUF"))
    fail<CheckpointError>(name, " is a GGUF file, which cannot be a shard of an index");
  if (head.size() <= 8)
    fail<CheckpointError>(name, " is truncated: it has only ", head.size(),
                          " bytes. Download it again.");
  fail<CheckpointError>(name, " is neither safetensors nor a file that torch saved");
}

LazyTensor raw_tensor(const IndexEntry& entry, const FilePtr& file) {
  const std::int64_t bytes = byte_size(entry.sizes, entry.dtype);
  if (file->size() != bytes) {
    fail<CheckpointError>(file->name(), file->size() < bytes ? " is truncated" : " is damaged",
                          ": it has ", grouped(file->size()), " bytes and its index describes ",
                          grouped(bytes));
  }
  return {entry.dtype, {.file = file, .sizes = entry.sizes}};
}

/// The index decides which file each tensor comes from.
FileContents read_indexed(const std::filesystem::path& index, const CheckpointOptions& options,
                          std::vector<Checkpoint::Shard>& shards) {
  const std::vector<IndexEntry> entries = read_index(index);
  std::map<std::string_view, std::optional<FileContents>> opened;
  for (const auto& entry : entries) opened.try_emplace(entry.file);
  FileContents all;
  const auto open = [&](const IndexEntry& entry) {
    const std::filesystem::path path = index.parent_path() / entry.file;
    if (std::error_code error; !std::filesystem::exists(path, error) && !error) {
      fail<CheckpointError>(path.string(), " is missing, though ", index.filename().string(),
                            " lists it. Download it again.");
    }
    const auto file = std::make_shared<const File>(path, opened.size() <= kMostHeldFiles);
    FileContents contents = entry.key.empty() ? FileContents{"raw", {{"", raw_tensor(entry, file)}}}
                                              : read_weights_file(file, options);
    shards.push_back({path, contents.format, file->size()});
    all.metadata.merge(contents.metadata);
    return contents;
  };
  for (const auto& entry : entries) {
    auto& shard = opened[entry.file];
    if (!shard) shard = open(entry);
    const LazyTensor* tensor = shard->tensors.find(entry.key);
    if (tensor == nullptr) {
      fail<CheckpointError>((index.parent_path() / entry.file).string(), " lacks '", entry.key,
                            "', which ", index.filename().string(), " puts there");
    }
    if (!all.tensors.set(entry.name, *tensor))
      fail<CheckpointError>(index.string(), " lists '", entry.name, "' twice");
  }
  std::sort(shards.begin(), shards.end(),
            [](const auto& a, const auto& b) { return a.path < b.path; });
  return all;
}

}  // namespace
}  // namespace detail

Checkpoint::Checkpoint(const std::filesystem::path& path, const CheckpointOptions& options)
    : path_(resolve_model_path(path)) {
  if (std::error_code ignored; std::filesystem::is_directory(path_, ignored))
    path_ = detail::choose_in_folder(path_);
  const auto file = std::make_shared<const detail::File>(path_);
  const std::string head = detail::head_of(*file);
  detail::FileContents contents;
  if (!detail::is_safetensors(head) && detail::text_start(head).starts_with('{')) {
    contents = detail::read_indexed(path_, options, shards_);
  } else if (!detail::is_safetensors(head) && head.starts_with("GGUF")) {
    contents = detail::read_gguf(file, options, shards_);
  } else {
    contents = detail::read_weights_file(file, options);
    shards_.push_back({path_, contents.format, file->size()});
  }
  const bool nests = std::any_of(shards_.begin(), shards_.end(), [](const Shard& shard) {
    return shard.format.starts_with("torch");
  });
  if (!nests && !options.key.value_or("").empty()) {
    detail::fail<CheckpointError>(path_.string(), " has no nested entries, so the key '",
                                  *options.key, "' means nothing in it");
  }
  tensors_ = std::move(contents.tensors);
  metadata_ = std::move(contents.metadata);
  gguf_ = std::move(contents.gguf);
}

}  // namespace bigtorch
