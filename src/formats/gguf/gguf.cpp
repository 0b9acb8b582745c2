// A split model is a set of whole GGUF files named NAME-00001-of-0000N.gguf. Each says which part
// it is, and the first has the model's metadata.

#include "formats/gguf/gguf.h"

#include "formats/folders/folder.h"
#include "formats/gguf/names.h"

namespace bigtorch::detail {
namespace {

constexpr std::int64_t kMostGgufParts = 10'000;

/// `index` counts from 0.
std::string gguf_part_suffix(std::int64_t index, std::int64_t count) {
  return shard_suffix(index + 1, count) + ".gguf";
}

/// The name of a split model's files without their suffix.
std::string gguf_stem(const std::string& name, const GgufMetadata& metadata, std::int64_t count) {
  const std::int64_t index = metadata.at<std::int64_t>("split.no");
  if (count > kMostGgufParts || index < 0 || index >= count)
    fail<CheckpointError>(name, " is damaged: it has split.no ", index, " and split.count ", count);
  const std::string suffix = gguf_part_suffix(index, count);
  if (!name.ends_with(suffix)) {
    fail<CheckpointError>(name, " is part ", index + 1, " of a model in ", count,
                          " files. The others can be found only if its name ends in ", suffix);
  }
  return name.substr(0, name.size() - suffix.size());
}

GgufHeader join_gguf_parts(const std::string& stem, std::int64_t count,
                           std::vector<Checkpoint::Shard>& shards) {
  GgufHeader model;
  for (std::int64_t index = 0; index < count; ++index) {
    const std::string path = stem + gguf_part_suffix(index, count);
    const FilePtr file = open_listed_file(path, "another part of the split model", count);
    GgufHeader part = read_gguf_header(file);
    if (part.metadata.at<std::int64_t>("split.no") != index ||
        part.metadata.at<std::int64_t>("split.count") != count) {
      fail<CheckpointError>(path, " is not the part that its name says");
    }
    if (index == 0) model.metadata = std::move(part.metadata);
    std::move(part.tensors.begin(), part.tensors.end(), std::back_inserter(model.tensors));
    if (model.tensors.size() > kMostTensors)
      fail<CheckpointError>(path, " brings the model past ", grouped(kMostTensors), " tensors");
    shards.push_back({path, "gguf", file->size()});
  }
  const std::int64_t stated = model.metadata.at<std::int64_t>("split.tensors.count");
  if (stated != std::ssize(model.tensors)) {
    fail<CheckpointError>(stem, gguf_part_suffix(0, count), " describes ", stated,
                          " tensors, but its parts hold ", model.tensors.size(),
                          ". They come from different models.");
  }
  return model;
}

}  // namespace

FileContents read_gguf(const FilePtr& file, const CheckpointOptions& options,
                       std::vector<Checkpoint::Shard>& shards) {
  GgufHeader model = read_gguf_header(file);
  // Merging the parts with llama-gguf-split leaves a count of 0.
  const auto* count = model.metadata.find<std::int64_t>("split.count");
  if (count != nullptr && *count > 1) {
    if (dynamic_cast<const File*>(file.get()) == nullptr)
      fail<CheckpointError>(file->name(),
                            " is a part of a split GGUF model, which must be opened by its path");
    model = join_gguf_parts(gguf_stem(file->name(), model.metadata, *count), *count, shards);
  } else {
    shards.push_back({file->name(), "gguf", file->size()});
  }
  return {.format = "gguf",
          .tensors = gguf_values(model, file->name(), options.keep_gguf_names),
          .gguf = std::move(model.metadata)};
}

bool is_later_gguf_part(const std::string& name) {
  const std::size_t length = gguf_part_suffix(0, 1).size();
  if (name.size() < length || !name.ends_with(".gguf")) return false;
  const std::string suffix = name.substr(name.size() - length);
  return suffix.substr(6, 4) == "-of-" && !suffix.starts_with("-00001");
}

}  // namespace bigtorch::detail
