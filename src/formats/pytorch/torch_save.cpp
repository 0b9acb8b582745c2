// The zip and the legacy container of torch.save. LibTorch's torch::save and TorchScript use the
// zip one too.

#include <unordered_map>

#include "bigtorch/detail/core/system.h"
#include "formats/pytorch/pickled_tensors.h"
#include "formats/pytorch/pt2.h"

namespace bigtorch::detail {
namespace {

/// After the pickles, for each key in turn: an element count and the unaligned data.
std::unordered_map<std::string_view, ZipArchive::Record> legacy_storages(const FilePtr& file,
                                                                         std::int64_t offset,
                                                                         const Pickle& object,
                                                                         const Pickle& keys) {
  std::unordered_map<std::string_view, std::optional<at::ScalarType>> dtypes;
  for (const auto id : object.persistent_ids())
    dtypes.try_emplace(object.string(object.item(id, 2)), storage_dtype(object, id));
  std::unordered_map<std::string_view, ZipArchive::Record> storages;
  for (const auto key : keys.items(keys.root())) {
    const auto dtype = dtypes[keys.string(key)];
    if (!dtype || storages.contains(keys.string(key)))
      fail<CheckpointError>(file->name(),
                            " has a storage that is repeated, unused or of an unknown type");
    const std::string header = read_string(*file, offset, sizeof(std::int64_t));
    const auto count = Cursor(header, file->name()).number<std::int64_t>();
    offset += sizeof count;
    if (count < 0 || count > (file->size() - offset) / dtype_byte_size(*dtype)) {
      fail<CheckpointError>(
          file->name(), " is truncated: a storage ends after the file does. Download it again.");
    }
    offset += (storages[keys.string(key)] = {file, offset, count * dtype_byte_size(*dtype)}).size;
  }
  return storages;
}

/// Five pickles: magic, version, system, the object, and its storages' keys.
FileContents legacy_tensors(const FilePtr& file, const std::string& head) {
  Cursor in(head, file->name());
  for (int skipped = 0; skipped < 3; ++skipped) (void)Pickle(in);
  const Pickle object(in);
  const Pickle keys(in);
  const auto storages =
      legacy_storages(file, std::ssize(head) - std::ssize(in.rest()), object, keys);
  const auto find_storage = [&](std::string_view key) {
    const auto found = storages.find(key);
    if (found == storages.end())
      fail<CheckpointError>(file->name(), " is damaged: it lacks the storage '", key, "'");
    return found->second;
  };
  FileContents contents = pickled_tensors(object, file->name(), find_storage, /*big_endian=*/false);
  contents.format = "torch legacy";
  return contents;
}

}  // namespace

FileContents read_torch_zip(const FilePtr& file, const CheckpointOptions& options) {
  ZipArchive zip(file, options.offload_folder);
  if (zip.find_by_basename(".data/extern_modules")) {
    fail<CheckpointError>(
        file->name(),
        " is a torch.package archive. Load it with PackageImporter in Python, and "
        "save the model's state dict.");
  }
  const std::string main = "data.pkl";
  const auto name = zip.find_by_basename(main);
  if (!name && is_pt2(zip)) return read_pt2_weights(std::move(zip), file->name());
  if (!name)
    fail<CheckpointError>(file->name(),
                          " is a zip file, but not one that torch saved: it has no data.pkl");
  const std::string folder = name->substr(0, name->size() - main.size());
  const bool big_endian =
      zip.contains(folder + "byteorder") && zip.read(folder + "byteorder", 16) == "big";
  const std::string bytes = zip.read(*name, Pickle::kMostBytes);
  Cursor in(bytes, file->name());
  const auto find_storage = [&](std::string_view key) {
    return zip.record(folder + "data/" + std::string(key));
  };
  FileContents contents = pickled_tensors(Pickle(in), file->name(), find_storage, big_endian);
  contents.format = "torch zip";
  // Freezing or tracing a TorchScript module turns weights into constants, which have no names.
  if (!zip.contains(folder + "constants/0")) return contents;
  if (contents.tensors.empty()) {
    fail<CheckpointError>(file->name(),
                          " is a frozen TorchScript module, whose weights are constants without "
                          "names. Save the module before freezing it.");
  }
  contents.left_out.emplace_back("the code's constants");
  return contents;
}

FileContents read_torch_legacy(const FilePtr& file) {
  // Nothing says where the pickles end, so ever more of the file is tried.
  const std::int64_t most = std::min(file->size(), Pickle::kMostBytes);
  for (std::int64_t bytes = 2 * kMiB;; bytes *= 4) {
    try {
      return legacy_tensors(file, read_string(*file, 0, std::min(bytes, most)));
    } catch (const EndOfData&) {
      if (bytes >= most) throw;
    }
  }
}

}  // namespace bigtorch::detail
