// The oldest container of torch.save, a tar file, as legacy_load in torch/serialization.py reads
// it. Its member "storages" has the data, "tensors" the shapes, and "pickle" the object, which
// refers to each tensor by a number.

#include <charconv>
#include <map>
#include <unordered_map>

#include "bigtorch/detail/core/system.h"
#include "formats/pytorch/pickled_tensors.h"

namespace bigtorch::detail {
namespace {

using TarMembers = std::map<std::string, ZipArchive::Record>;

/// Each member is a block with its name and its size in octal, and then its data in whole blocks.
TarMembers tar_members(const FilePtr& file) {
  constexpr std::int64_t kBlock = 512;
  constexpr int kMostMembers = 64;
  TarMembers members;
  std::int64_t offset = 0;
  for (int count = 0; count < kMostMembers && offset < file->size(); ++count) {
    const std::string header = read_string(*file, offset, kBlock);
    if (header[0] == '\0') break;
    std::uint64_t size = 0;
    if (std::from_chars(&header[124], &header[136], size, 8).ec != std::errc())
      fail<CheckpointError>(file->name(), " is a damaged tar file, or has a member of over 8 GiB");
    const ZipArchive::Record member{file, offset + kBlock, static_cast<std::int64_t>(size)};
    if (member.size > file->size() - member.offset)
      fail<CheckpointError>(file->name(), " is a truncated tar file. Download it again.");
    const std::string name = header.substr(0, std::min<std::size_t>(header.find('\0'), 100));
    members[name.starts_with("./") ? name.substr(2) : name] = member;
    offset = member.offset + round_up(member.size, kBlock);
  }
  return members;
}

/// Reads the pickles, numbers and data that follow each other in a member.
class TarMemberReader {
 public:
  explicit TarMemberReader(ZipArchive::Record member) : rest_(std::move(member)) {}

  /// Nothing says where a pickle ends, so `most_bytes` are read. It is valid until the next one is.
  Pickle pickle(std::int64_t most_bytes = 256) {
    bytes_ = read_string(*rest_.source, rest_.offset, std::min(rest_.size, most_bytes));
    Cursor in(bytes_, rest_.source->name());
    Pickle result(in);
    take(std::ssize(bytes_) - std::ssize(in.rest()), 1);
    return result;
  }

  /// The pickled number of the records that follow.
  std::int64_t record_count() {
    const std::int64_t count = pickle().root().number;
    check_tensor_count(std::max<std::int64_t>(count, 0), rest_.source->name());
    return count;
  }

  Shape numbers(std::int64_t count) {
    const ZipArchive::Record range = take(count, sizeof(std::int64_t));
    Shape result(count);
    range.source->read(range.offset,
                       std::as_writable_bytes(std::span(result.data(), result.size())));
    return result;
  }

  ZipArchive::Record take(std::int64_t count, std::int64_t item_bytes) {
    if (count < 0 || count > rest_.size / item_bytes)
      fail<CheckpointError>(rest_.source->name(),
                            " is damaged: a record ends after its member does");
    ZipArchive::Record taken{rest_.source, rest_.offset, count * item_bytes};
    rest_.offset += taken.size;
    rest_.size -= taken.size;
    return taken;
  }

 private:
  ZipArchive::Record rest_;
  std::string bytes_;
};

struct TarStorage {
  ZipArchive::Record bytes;
  at::ScalarType dtype;
};

template <class Map>
typename Map::mapped_type find_by_number(const Map& map, const typename Map::key_type& key,
                                         const std::string& origin) {
  const auto found = map.find(key);
  if (found == map.end()) fail<CheckpointError>(origin, " is damaged: it lacks the object ", key);
  return found->second;
}

std::unordered_map<std::int64_t, TarStorage> tar_storages(const ZipArchive::Record& member) {
  const std::string& origin = member.source->name();
  std::unordered_map<std::int64_t, TarStorage> storages;
  TarMemberReader in(member);
  for (std::int64_t left = in.record_count(); left > 0; --left) {
    // Its number, its device and its class.
    const Pickle head = in.pickle();
    const auto dtype =
        find_dtype(&DtypeNames::storage, head.global_name(head.item(head.root(), 2), "torch"));
    if (!dtype) fail<CheckpointError>(origin, " has a storage of an unknown type");
    const std::int64_t count = in.numbers(1)[0];
    storages[head.item(head.root(), 0).number] = {in.take(count, dtype_byte_size(*dtype)), *dtype};
  }
  // Each view has its number, its base's number, its offset and its size.
  const Pickle views = in.pickle(Pickle::kMostBytes);
  for (const Pickle::Value view : views.items(views.root())) {
    const TarStorage base = find_by_number(storages, views.item(view, 1).number, origin);
    TarMemberReader elements(base.bytes);
    const std::int64_t element = dtype_byte_size(base.dtype);
    elements.take(views.item(view, 2).number, element);
    storages[views.item(view, 0).number] = {elements.take(views.item(view, 3).number, element),
                                            base.dtype};
  }
  return storages;
}

/// By their numbers as text, which is how the object refers to them.
std::unordered_map<std::string, LazyTensor> tar_tensors(const TarMembers& members,
                                                        const std::string& origin) {
  const auto storages = tar_storages(members.at("storages"));
  std::unordered_map<std::string, LazyTensor> tensors;
  TarMemberReader in(members.at("tensors"));
  for (std::int64_t left = in.record_count(); left > 0; --left) {
    // Its number, its storage's number and its class.
    const Pickle head = in.pickle();
    const std::string number = std::to_string(head.item(head.root(), 0).number);
    const TarStorage storage = find_by_number(storages, head.item(head.root(), 1).number, origin);
    // The rank is 32 bits wide, and what follows it may be anything.
    const auto rank = static_cast<std::uint32_t>(in.numbers(1)[0]);
    if (rank > kMostDims) fail<CheckpointError>(origin, " has a tensor with a malformed shape");
    const StorageView view{
        .sizes = in.numbers(rank), .strides = in.numbers(rank), .offset = in.numbers(1)[0]};
    // A tensor without dimensions was empty in those days.
    tensors.insert_or_assign(number,
                             rank == 0 && storage.bytes.size == 0
                                 ? LazyTensor(storage.dtype, {.sizes = {0}})
                                 : view_of_storage(storage.bytes, storage.dtype, view,
                                                   text("the tensor ", number, " in ", origin)));
  }
  return tensors;
}

}  // namespace

FileContents read_torch_tar(const FilePtr& file) {
  const std::string& origin = file->name();
  const TarMembers members = tar_members(file);
  if (!members.contains("storages") || !members.contains("tensors") ||
      !members.contains("pickle")) {
    const bool is_nemo = members.contains("model_weights.ckpt") ||
                         members.contains("model_config.yaml") || origin.ends_with(".nemo");
    fail<CheckpointError>(origin, is_nemo ? " is a NeMo archive (.nemo)" : " is a tar archive",
                          ", not a file of weights. Unpack it with 'tar -xf', and name the ",
                          is_nemo ? "model_weights" : "weights", " in it.");
  }
  const auto tensors = tar_tensors(members, origin);
  TarMemberReader in(members.at("pickle"));
  FileContents contents = pickled_tensors(
      in.pickle(Pickle::kMostBytes), origin,
      [&](std::string_view key) -> ZipArchive::Record {
        fail<CheckpointError>(origin, " is damaged: it lacks the storage '", key, "'");
      },
      /*big_endian=*/false,
      [&](std::string_view number) {
        return find_by_number(tensors, std::string(number), origin);
      });
  contents.format = "torch tar";
  return contents;
}

}  // namespace bigtorch::detail
