// safetensors: a little-endian u64 header length, a JSON header, then data that the header's
// offsets cover with no hole, overlap or tail.

#include <algorithm>
#include <cstring>

#include "formats/json/tensor_fields.h"
#include "formats/writers.h"

namespace bigtorch::detail {
namespace {

constexpr std::uint64_t kMostHeaderBytes = 100'000'000;
constexpr std::string_view kMetadataKey = "__metadata__";

static_assert(std::endian::native == std::endian::little);

[[noreturn]] void fail_truncated(const ByteSource& file, std::int64_t described) {
  fail<CheckpointError>(file.name(), " is truncated: it has ", grouped(file.size()),
                        " bytes and its header describes ", grouped(described),
                        ". Download it again.");
}

LazyTensor safetensors_entry(const TensorFields& fields, const FilePtr& file,
                             std::int64_t data_start) {
  const std::string& origin = file->name();
  const at::ScalarType dtype = required_dtype(fields, &DtypeNames::safetensors, origin);
  Shape sizes = required(fields.lists, "shape", fields, origin);
  const Shape& offsets = required(fields.lists, "data_offsets", fields, origin);
  check_shape(sizes, fields.name, origin);
  if (dtype == at::kFloat4_e2m1fn_x2) {
    if (sizes.empty() || sizes.back() % 2 != 0) {
      fail<CheckpointError>(origin, " stores '", fields.name, "' as F4 with an odd last dimension");
    }
    sizes.back() /= 2;
  }
  if (offsets.size() != 2 || offsets[1] - offsets[0] != byte_size(sizes, dtype) ||
      offsets[1] > std::int64_t{1} << 60) {
    fail<CheckpointError>(origin, " gives '", fields.name, "' the offsets ",
                          at::IntArrayRef(offsets), ", but its shape takes ",
                          grouped(byte_size(sizes, dtype)), " bytes");
  }
  return {dtype, {.file = file, .offset = data_start + offsets[0], .sizes = std::move(sizes)}};
}

struct Range {
  std::int64_t begin;
  std::int64_t end;
  std::size_t tensor;
  bool operator<(const Range& other) const {
    return std::pair(begin, end) < std::pair(other.begin, other.end);
  }
};

void check_coverage(std::vector<Range> ranges, const LazyTensors& tensors, const ByteSource& file,
                    std::int64_t data_start) {
  std::sort(ranges.begin(), ranges.end());
  std::int64_t covered = 0;
  for (const Range& range : ranges) {
    if (range.begin != covered) {
      fail<CheckpointError>(
          file.name(), " is damaged: '",
          (tensors.begin() + static_cast<std::ptrdiff_t>(range.tensor))->first,
          range.begin < covered ? "' overlaps another tensor" : "' follows a hole");
    }
    covered = range.end;
  }
  if (data_start + covered > file.size()) fail_truncated(file, data_start + covered);
  if (data_start + covered < file.size()) {
    fail<CheckpointError>(file.name(), " is damaged: ", grouped(file.size() - data_start - covered),
                          " bytes follow its last tensor");
  }
}

}  // namespace

FileContents read_safetensors(const FilePtr& file) {
  std::uint64_t length = 0;
  std::memcpy(&length, read_string(*file, 0, sizeof length).data(), sizeof length);
  if (length > kMostHeaderBytes) {
    fail<CheckpointError>(file->name(), " claims a header of ", length,
                          " bytes; the format allows 100,000,000");
  }
  const auto data_start = static_cast<std::int64_t>(sizeof length + length);
  if (data_start > file->size()) fail_truncated(*file, data_start);

  FileContents contents{.format = "safetensors"};
  std::vector<Range> ranges;
  const std::string origin = "the header of " + file->name();
  walk_tensors(
      read_string(*file, sizeof length, static_cast<std::int64_t>(length)), origin, 1,
      [](const JsonPath& path) { return path[0] != kMetadataKey; },
      [&](const TensorFields& fields) {
        if (!contents.tensors.set(fields.name, safetensors_entry(fields, file, data_start))) {
          fail<CheckpointError>(origin, " lists '", fields.name, "' twice");
        }
        const Shape& offsets = fields.lists.at("data_offsets");
        ranges.push_back({offsets[0], offsets[1], ranges.size()});
      },
      [&](const JsonPath& path, const JsonValue& value) {
        using Kind = JsonValue::Kind;
        const bool valid = path.size() == 1
                               ? value.kind == Kind::kObject || value.kind == Kind::kNull
                               : value.kind == Kind::kString && contents.metadata.size() < 100'000;
        if (path[0] != kMetadataKey || !valid)
          fail<CheckpointError>(origin, " has a malformed entry '", path.back(), "'");
        if (path.size() == 2) contents.metadata[path[1]] = value.text;
      });
  check_coverage(std::move(ranges), contents.tensors, *file, data_start);
  return contents;
}

std::string safetensors_header(const std::vector<Outgoing>& tensors, const Metadata& metadata) {
  std::string header = text("{\"", kMetadataKey, "\":", dump_json(metadata));
  std::int64_t offset = 0;
  for (const auto& tensor : tensors) {
    const std::string_view dtype = spell_dtype(&DtypeNames::safetensors, tensor.dtype());
    std::vector<std::int64_t> shape = tensor.sizes().vec();
    const bool packed = tensor.dtype() == at::kFloat4_e2m1fn_x2;
    if (dtype.empty() || tensor.name == kMetadataKey || (packed && shape.empty())) {
      fail("safetensors cannot hold '", tensor.name, "', of dtype ", dtype_name(tensor.dtype()));
    }
    if (packed) shape.back() *= 2;
    header += "," + json_string(tensor.name) + ":";
    header += dump_json(
        {{"dtype", dtype}, {"shape", shape}, {"data_offsets", {offset, offset + tensor.bytes()}}});
    offset += tensor.bytes();
  }
  header += '}';
  // Trailing spaces are allowed, and give the data the alignment that torch's allocator would.
  std::uint64_t length = round_up(std::ssize(header) + 8, alignment(/*on_accelerator=*/false)) - 8;
  if (length > kMostHeaderBytes)
    fail("too many tensors for one safetensors file: lower max_shard_size");
  header.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header;
}

}  // namespace bigtorch::detail
