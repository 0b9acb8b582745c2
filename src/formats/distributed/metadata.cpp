#include "formats/distributed/metadata.h"

#include <map>
#include <set>
#include <unordered_map>

#include "bigtorch/detail/core/system.h"
#include "formats/folders/folder.h"
#include "formats/json/tensor_fields.h"
#include "formats/pytorch/pickle.h"

namespace bigtorch::detail {
namespace {

class MetadataReader {
 public:
  MetadataReader(const Pickle& pickle, const ByteSource& file)
      : pickle_(pickle), origin_(file.name()), budget_(16 * file.size()) {}

  std::vector<DistributedItem> read() && {
    const Value root = pickle_.root();
    if (pickle_.class_name(root, "torch") != "Metadata") refuse("it holds no Metadata");
    for_each_pair(pickle_.attribute(root, "storage_data"), [&](Value index, Value place) {
      places_[{name_of(pickle_.attribute(index, "fqn")),
               shape_of(pickle_.attribute(index, "offset"))}] = place;
    });
    for_each_pair(pickle_.attribute(root, "planner_data"), [&](Value name, Value keys) {
      if (name.kind == Kind::kString) keys_[name_of(name)] = keys;
    });
    std::vector<DistributedItem> items;
    for_each_pair(pickle_.attribute(root, "state_dict_metadata"), [&](Value name, Value item) {
      check_tensor_count(items.size() + 1, origin_);
      items.push_back(item_of(name_of(name), item));
    });
    return items;
  }

 private:
  using Kind = Pickle::Kind;
  using Value = Pickle::Value;

  static constexpr std::size_t kMostNameBytes = 4096;
  static constexpr std::size_t kMostKeys = 8;

  [[noreturn]] void refuse(const std::string& cause) const {
    fail<CheckpointError>(origin_, " is not the metadata of a distributed checkpoint: ", cause);
  }

  /// Shared values can make a few bytes stand for any number of chunks.
  void spend(std::size_t bytes) {
    if ((budget_ -= static_cast<std::int64_t>(bytes)) < 0) refuse("it repeats itself too often");
  }

  template <class Visit>
  void for_each_pair(Value dict, const Visit& visit) {
    const auto items = pickle_.pairs(dict);
    for (std::size_t i = 0; i + 1 < items.size(); i += 2) visit(items[i], items[i + 1]);
  }

  std::string_view name_of(Value value) {
    const std::string_view name = pickle_.string(value);
    if (value.kind != Kind::kString || name.size() > kMostNameBytes)
      refuse("a name is missing or too long");
    spend(name.size());
    return name;
  }

  [[nodiscard]] std::int64_t count_of(Value value) const {
    if (value.kind != Kind::kInteger || value.number < 0) refuse("a size or an offset is absurd");
    return value.number;
  }

  /// A torch.Size is pickled as a call with a tuple. What is absent has no dimensions.
  Shape shape_of(Value size) {
    const auto numbers =
        pickle_.items(size.kind == Kind::kObject ? pickle_.item(pickle_.item(size, 1), 0) : size);
    if (numbers.size() > kMostDims) refuse("a shape has too many dimensions");
    spend(8 * numbers.size() + 32);
    Shape shape;
    for (const Value number : numbers) shape.push_back(count_of(number));
    return shape;
  }

  std::vector<std::string> keys_of(std::string_view name) {
    std::vector<std::string> keys;
    for (const Value key : pickle_.items(keys_[name])) {
      if (keys.size() == kMostKeys) break;
      keys.push_back(key.kind == Kind::kString ? std::string(name_of(key))
                                               : std::to_string(key.number));
    }
    return keys;
  }

  StoredChunk chunk_of(std::string_view name, const Shape& start, const Shape& sizes) {
    StoredChunk chunk{start, sizes};
    const auto found = places_.find({name, start});
    if (found == places_.end()) return chunk;
    const auto field = [&](const char* key) { return pickle_.attribute(found->second, key); };
    chunk.file = confined(std::string(name_of(field("relative_path"))), origin_);
    chunk.offset = count_of(field("offset"));
    chunk.length = count_of(field("length"));
    if (const auto transforms = pickle_.items(field("transform_descriptors")); !transforms.empty())
      chunk.transform = name_of(transforms[0]);
    return chunk;
  }

  DistributedItem item_of(std::string_view name, Value stored) {
    DistributedItem item{std::string(name), keys_of(name)};
    if (pickle_.class_name(stored, "torch") == "BytesStorageMetadata") return item;
    if (pickle_.class_name(stored, "torch") != "TensorStorageMetadata")
      refuse(text("'", name, "' is neither a tensor nor bytes"));
    item.is_tensor = true;
    // The state of TensorProperties is a tuple that starts with the dtype. It once was a dict.
    const Value properties = pickle_.attribute(stored, "properties");
    const Value state = pickle_.item(properties, 2);
    const Value dtype =
        state.kind == Kind::kDict ? pickle_.attribute(properties, "dtype") : pickle_.item(state, 0);
    item.dtype = pickle_.global_name(dtype, "torch").substr(0, 64);
    item.sizes = shape_of(pickle_.attribute(stored, "size"));
    check_shape(item.sizes, item.name, origin_);
    std::set<std::pair<Shape, Shape>> seen;
    for (const Value chunk : pickle_.items(pickle_.attribute(stored, "chunks"))) {
      const Shape start = shape_of(pickle_.attribute(chunk, "offsets"));
      const Shape sizes = shape_of(pickle_.attribute(chunk, "sizes"));
      const bool is_empty = std::find(sizes.begin(), sizes.end(), 0) != sizes.end();
      if (!is_empty && seen.emplace(start, sizes).second)
        item.chunks.push_back(chunk_of(name, start, sizes));
    }
    return item;
  }

  const Pickle& pickle_;
  const std::string& origin_;
  std::int64_t budget_;
  /// Each chunk's _StorageInfo, by the tensor's name and the chunk's start.
  std::map<std::pair<std::string_view, Shape>, Value> places_;
  std::unordered_map<std::string_view, Value> keys_;
};

}  // namespace

std::vector<DistributedItem> read_distributed_metadata(const ByteSource& file) {
  if (file.size() > 256 * kMiB)
    fail<CheckpointError>(file.name(), " is too large for a checkpoint's metadata: over 256 MiB");
  const std::string bytes = read_string(file, 0, file.size());
  Cursor in(bytes, file.name());
  // It has a dozen objects for each chunk, and a training on many GPUs has millions of chunks.
  const Pickle pickle(in, /*allowance=*/1 + file.size() / (6 * kMiB));
  return MetadataReader(pickle, file).read();
}

}  // namespace bigtorch::detail
