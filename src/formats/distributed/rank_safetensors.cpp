// The safetensors files of torch.distributed.checkpoint. A header says where each of its tensors
// starts in the whole one, but nothing says how large that is or how many ranks there were.

#include <set>

#include "bigtorch/detail/core/patterns.h"
#include "bigtorch/detail/io/unreadable.h"
#include "bigtorch/util/text_file.h"
#include "formats/distributed/chunks.h"
#include "formats/distributed/distributed.h"
#include "formats/folders/folder.h"
#include "formats/json/tensor_fields.h"

namespace bigtorch::detail {
namespace {

constexpr const char* kShardingInfo = "DCP_SHARDING_INFO";
constexpr const char* kRankFilePattern = "shard-*-model-*-of-*.safetensors";

/// The tensor is taken to end where its last chunk does.
LazyTensor join_unsized_chunks(const std::vector<TensorChunk>& chunks, const std::string& name,
                               const std::string& folder) {
  Shape sizes(chunks[0].values.dim(), 0);
  for (const auto& [start, values] : chunks) {
    for (std::size_t dim = 0; dim < std::min({sizes.size(), start.size(), values.sizes().size()});
         ++dim)
      sizes[dim] = std::max(sizes[dim], start[dim] + values.sizes()[dim]);
  }
  check_shape(sizes, name, folder);
  const at::ScalarType dtype = chunks[0].values.scalar_type();
  return tensor_or_error(
      [&] { return join_chunks(chunks, dtype, sizes, text("'", name, "' in ", folder)); }, dtype,
      sizes);
}

[[noreturn]] void fail_for_one_rank(const std::string& name) {
  fail<CheckpointError>(name,
                        " is one rank's file of a distributed checkpoint "
                        "(torch.distributed.checkpoint), and holds only chunks of the tensors. "
                        "Name the folder that has the files of all ranks.");
}

[[noreturn]] void fail_for_lost_chunks(const std::string& name) {
  fail<CheckpointError>(name,
                        " is of a distributed checkpoint that has lost chunks, since its ranks "
                        "wrote over each other's files. Save it again with save_distributed=True.");
}

}  // namespace

bool is_rank_safetensors_name(const std::string& name) {
  return match_pattern(kRankFilePattern, name).has_value();
}

std::map<std::string, Shape> saved_offsets(const FileContents& contents,
                                           const std::string& origin) {
  std::map<std::string, Shape> starts;
  const auto json = contents.metadata.find(kShardingInfo);
  if (json == contents.metadata.end()) return starts;
  const std::string subject = text(kShardingInfo, " in ", origin);
  walk_tensors(
      json->second, subject, 1, [](const JsonPath& /*path*/) { return true; },
      [&](const TensorFields& fields) {
        const Shape start = required(fields.lists, "saved_offsets", fields, subject);
        check_shape(start, fields.name, subject);
        starts[fields.name] = start;
      },
      [](const JsonPath& /*path*/, const JsonValue& /*value*/) {});
  return starts;
}

OpenedCheckpoint open_rank_safetensors(const std::filesystem::path& folder,
                                       const std::vector<std::string>& names) {
  OpenedCheckpoint whole{.path = folder, .contents = {.format = "safetensors"}};
  std::map<std::string, std::vector<TensorChunk>> chunks;
  std::set<std::string_view> ranks;
  for (const std::string& name : names) {
    ranks.insert(match_pattern(kRankFilePattern, name).value()[0]);
    const FilePtr file = open_listed_file(folder / name, "its folder", names.size());
    const FileContents contents = read_weights_file(file, {});
    whole.shards.push_back({file->name(), contents.format, file->size()});
    const std::map<std::string, Shape> starts = saved_offsets(contents, file->name());
    for (const auto& [key, tensor] : contents.tensors) {
      if (!starts.contains(key))
        fail<CheckpointError>(file->name(), " does not say which chunk of '", key, "' it holds");
      chunks[key].push_back({starts.at(key), tensor});
    }
  }
  for (const auto& [key, of_tensor] : chunks)
    whole.contents.tensors.set(key, join_unsized_chunks(of_tensor, key, folder));
  whole.doubt =
      text("it is a distributed checkpoint with the files of ", ranks.size(),
           ranks.size() == 1 ? " rank" : " ranks", ", and they do not record how many there were");
  return whole;
}

FileContents read_whole_tensors(const FilePtr& file, const CheckpointOptions& options,
                                bool is_indexed) {
  const std::string& name = file->name();
  // With a single chunk in it, such a file looks like an ordinary one of torch.save.
  if (name.ends_with(".distcp")) fail_for_one_rank(name);
  FileContents contents = read_weights_file(file, options);
  // The first rank's chunks all start at 0, as whole tensors do. But an index is written only when
  // the ranks are not meant to save apart.
  if (!is_indexed && contents.metadata.contains(kShardingInfo)) fail_for_one_rank(name);
  for (const auto& [key, start] : saved_offsets(contents, name)) {
    if (c10::sum_integers(start) > 0) fail_for_lost_chunks(name);
  }
  return contents;
}

void refuse_overwritten_chunks(const OpenedCheckpoint& indexed) {
  if (!indexed.contents.metadata.contains(kShardingInfo)) return;
  std::int64_t bytes = 0;
  for (const auto& [name, tensor] : indexed.contents.tensors) bytes += tensor.nbytes();
  walk_json(read_text_file(indexed.path), indexed.path,
            [&](const JsonPath& path, const JsonValue& value) {
              if (path == JsonPath{"metadata", "total_size"} && value.count > bytes)
                fail_for_lost_chunks(indexed.path);
            });
}

}  // namespace bigtorch::detail
