#include "formats/writers.h"
#include "formats/folders/folder.h"
#include "formats/folders/index.h"

namespace bigtorch::detail {
namespace {

void write_text(const FolderUpdate& update, const std::string& name, const std::string& text) {
  OutputFile file = update.create(name);
  file.append(text);
  file.sync();
}

/// The usual names, or with a counter if a file has one of those: the old shards must stay whole
/// until the index changes.
std::vector<std::string> free_shard_names(const FolderUpdate& update, std::size_t count) {
  for (int round = 0;; ++round) {
    std::vector<std::string> names;
    for (std::size_t i = 1; i <= count; ++i) {
      names.push_back(
          text("model", shard_suffix(i, count), round > 0 ? text(".", round) : "", ".safetensors"));
    }
    if (std::none_of(names.begin(), names.end(),
                     [&](const auto& name) { return update.exists(name); }))
      return names;
  }
}

constexpr const char* kSingleFileName = "model.safetensors";
constexpr const char* kShardIndexName = "model.safetensors.index.json";

/// Replaces the folder's checkpoint by the files of these names. Readers take the single file
/// before the index, so each step shows all old or all new weights.
void publish_checkpoint(const FolderUpdate& update, const std::filesystem::path& folder,
                        const std::vector<std::string>& names) {
  const bool sharded = names.size() > 1;
  const std::vector<std::string> old_shards = indexed_shards(folder / kShardIndexName);
  for (const auto& name : names) update.publish(name);
  update.barrier();
  if (sharded) update.publish(kShardIndexName);
  update.barrier();
  update.remove(sharded ? kSingleFileName : kShardIndexName);
  update.barrier();
  for (const auto& name : old_shards) {
    const bool ours = name.starts_with("model-") && name.ends_with(".safetensors") &&
                      name.find('/') == std::string::npos;
    if (ours && std::find(names.begin(), names.end(), name) == names.end()) update.remove(name);
  }
}

}  // namespace

void write_safetensors(OutputFile file, std::vector<Outgoing> tensors, const Metadata& metadata,
                       TensorWriter& writer) {
  // The format allows no padding, so wide dtypes go first to keep every tensor aligned.
  std::stable_sort(tensors.begin(), tensors.end(), [](const Outgoing& a, const Outgoing& b) {
    return dtype_byte_size(a.dtype()) > dtype_byte_size(b.dtype());
  });
  file.append(safetensors_header(tensors, metadata));
  writer.append(file, tensors);
  file.sync();
}

void save_sharded(std::vector<Outgoing> tensors, const std::filesystem::path& folder,
                  const SaveOptions& options) {
  std::vector<std::vector<Outgoing>> shards(1);
  std::int64_t total = 0;
  std::int64_t in_shard = 0;
  for (auto& tensor : tensors) {
    if (options.dtype && c10::isFloatingType(tensor.dtype()))
      tensor.values = cast_part(tensor.values, *options.dtype, tensor.name);
    if (in_shard > 0 && in_shard + tensor.bytes() > options.max_shard_size) {
      shards.emplace_back();
      in_shard = 0;
    }
    in_shard += tensor.bytes();
    total += tensor.bytes();
    shards.back().push_back(std::move(tensor));
  }

  const FolderUpdate update(folder);
  const bool sharded = shards.size() > 1;
  const auto names =
      sharded ? free_shard_names(update, shards.size()) : std::vector<std::string>{kSingleFileName};
  std::map<std::string, std::string> weight_map;
  TensorWriter writer(options.progress, total);
  for (std::size_t i = 0; i < shards.size(); ++i) {
    for (const auto& tensor : shards[i]) weight_map[tensor.name] = names[i];
    write_safetensors(update.create(names[i]), std::move(shards[i]), {{"format", "pt"}}, writer);
  }
  if (sharded) write_text(update, kShardIndexName, shard_index(weight_map, total));

  publish_checkpoint(update, folder, names);
}

void save_offload_folder(const std::vector<Outgoing>& tensors,
                         const std::filesystem::path& folder) {
  for (const auto& tensor : tensors) {
    if (tensor.name.find_first_of(std::string("/\0", 2)) != std::string::npos) {
      fail("the tensor name '", tensor.name, "' cannot be a file name");
    }
  }
  const FolderUpdate update(folder);
  TensorWriter writer;
  for (const auto& tensor : tensors) {
    OutputFile file = update.create(tensor.name + ".dat");
    writer.append(file, {tensor});
    file.sync();
  }
  write_text(update, "index.json", offload_index(tensors));
  // The format fixes the file names, so a crash among the renames must leave no index over a mix.
  update.remove("index.json");
  update.barrier();
  for (const auto& tensor : tensors) update.publish(tensor.name + ".dat");
  update.barrier();
  update.publish("index.json");
  update.barrier();
}

}  // namespace bigtorch::detail
