// The entry points that write, compiled once so that callers need not.

#include "bigtorch/flat/flatten.h"
#include "bigtorch/load.h"
#include "formats/composite/composite.h"
#include "formats/writers.h"

namespace bigtorch {
namespace {

constexpr const char* kFlatBufferKey = "buffer";
constexpr const char* kFlatMetadataKey = "bigtorch.flat";

std::vector<detail::Outgoing> outgoing_tensors(const LazyTensors& tensors) {
  detail::refuse_to_save_bare_codes(tensors);
  std::vector<detail::Outgoing> outgoing;
  for (const auto& [name, tensor] : tensors)
    outgoing.push_back({name, {tensor, tensor.scalar_type()}});
  return outgoing;
}

void write_one_file(const std::filesystem::path& file, std::vector<detail::Outgoing> tensors,
                    const detail::Metadata& metadata) {
  const detail::FolderUpdate update(file.parent_path());
  detail::TensorWriter writer;
  detail::write_safetensors(update.create(file.filename()), std::move(tensors), metadata, writer);
  update.publish(file.filename());
  update.barrier();
}

}  // namespace

void save_model(ModuleRef model, const std::filesystem::path& folder, const SaveOptions& options) {
  const ModuleTree tree(model);
  if (options.dtype) detail::refuse_to_cast_codes(tree);
  std::vector<detail::Outgoing> tensors;
  for (const int owner : tree.owners())
    tensors.push_back(detail::outgoing(tree[owner].name, tree[owner].tensor));
  detail::save_sharded(std::move(tensors), folder, options);
}

void save_tensors(const LazyTensors& tensors, const std::filesystem::path& folder,
                  const SaveOptions& options) {
  if (options.dtype) detail::refuse_to_cast_codes(tensors);
  detail::save_sharded(outgoing_tensors(tensors), folder, options);
}

void save_file(const LazyTensors& tensors, const std::filesystem::path& file) {
  write_one_file(file, outgoing_tensors(tensors), {{"format", "pt"}});
}

void offload_state_dict(const std::filesystem::path& save_dir, const StateDict& state_dict) {
  std::vector<detail::Outgoing> tensors;
  for (const auto& [name, tensor] : state_dict) tensors.push_back(detail::outgoing(name, tensor));
  detail::save_offload_folder(tensors, save_dir);
}

void save_flat_model(const FlatModel& flat, const std::filesystem::path& file) {
  (void)detail::flat_views(flat.buffer, flat.metadata);
  write_one_file(file, {detail::outgoing(kFlatBufferKey, flat.buffer)},
                 {{"format", "pt"}, {kFlatMetadataKey, to_json(flat.metadata)}});
}

FlatModel load_flat_model(const std::filesystem::path& file) {
  const Checkpoint checkpoint(file);
  const auto json = checkpoint.metadata().find(kFlatMetadataKey);
  if (json == checkpoint.metadata().end())
    detail::fail<CheckpointError>(file.string(), " is not a flat model");
  FlatModel flat{.metadata = flat_metadata_from_json(json->second)};
  flat.buffer = checkpoint.at(kFlatBufferKey).read();
  (void)detail::flat_views(flat.buffer, flat.metadata);
  return flat;
}

}  // namespace bigtorch
