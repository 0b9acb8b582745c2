#include "formats/gguf/header.h"

#include <bit>
#include <cstring>

#include "bigtorch/detail/core/system.h"
#include "formats/json/tensor_fields.h"

namespace bigtorch::detail {
namespace {

// A vocabulary of 260,000 tokens with its merges has a million values in 15 MB.
constexpr std::int64_t kMostGgufHeaderBytes = 100'000'000;
constexpr std::uint64_t kMostGgufKeys = 100'000;
constexpr std::uint64_t kMostGgufElements = 5'000'000;

/// Reads a header, whose length the file does not give, a piece at a time.
class GgufReader {
 public:
  explicit GgufReader(const ByteSource& file) : file_(file) {}

  [[nodiscard]] std::int64_t position() const { return position_; }
  /// Says what is being read, for error messages.
  void enter(std::string place) { place_ = std::move(place); }

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail<CheckpointError>(file_.name(), " has ", parts..., " in ", place_);
  }

  std::string_view take(std::uint64_t count) {
    if (count > static_cast<std::uint64_t>(file_.size() - position_)) {
      fail<CheckpointError>(file_.name(), " is truncated or damaged: it ends within ", place_,
                            ". Download it again.");
    }
    const std::int64_t end = position_ + static_cast<std::int64_t>(count);
    if (end > kMostGgufHeaderBytes)
      refuse("a header that passes the limit of ", grouped(kMostGgufHeaderBytes), " bytes");
    if (end > buffer_start_ + std::ssize(buffer_)) {
      buffer_start_ = position_;
      buffer_.resize(std::min(std::max(end, position_ + 65536), file_.size()) - position_);
      file_.read(position_, std::as_writable_bytes(std::span(buffer_)));
    }
    return std::string_view(buffer_).substr(std::exchange(position_, end) - buffer_start_, count);
  }

  template <class T>
  T number() {
    T value{};
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  std::string string() { return std::string(take(number<std::uint64_t>())); }

  GgufValue value() {
    const auto kind = number<GgufKind>();
    if (kind == GgufKind::kArray) return array();
    if (kind == GgufKind::kText) return string();
    if (kind == GgufKind::kF32 || kind == GgufKind::kF64) return floating(kind);
    if (kind == GgufKind::kBool) return integer(kind) != 0;
    return integer(kind);
  }

 private:
  double floating(GgufKind kind) {
    return kind == GgufKind::kF32 ? number<float>() : number<double>();
  }

  std::int64_t integer(GgufKind kind) {
    using enum GgufKind;
    if (kind == kU8 || kind == kBool) return number<std::uint8_t>();
    if (kind == kI8) return number<std::int8_t>();
    if (kind == kU16) return number<std::uint16_t>();
    if (kind == kI16) return number<std::int16_t>();
    if (kind == kU32) return number<std::uint32_t>();
    if (kind == kI32) return number<std::int32_t>();
    if (kind == kU64 || kind == kI64) return number<std::int64_t>();
    refuse("a value of the unknown type ", static_cast<std::uint32_t>(kind));
  }

  GgufValue array() {
    const auto kind = number<GgufKind>();
    const auto count = number<std::uint64_t>();
    if (kind == GgufKind::kArray) refuse("an array of arrays, which llama.cpp refuses too,");
    if (count > kMostGgufElements - elements_)
      refuse("arrays that pass the limit of ", grouped(kMostGgufElements), " elements");
    elements_ += count;
    const auto list = [count](const auto& next) {
      std::vector<decltype(next())> values;
      while (values.size() < count) values.push_back(next());
      return GgufValue(std::move(values));
    };
    if (kind == GgufKind::kText) return list([&] { return string(); });
    if (kind == GgufKind::kF32 || kind == GgufKind::kF64)
      return list([&] { return floating(kind); });
    return list([&] { return integer(kind); });
  }

  const ByteSource& file_;
  std::string place_ = "its header";
  std::string buffer_;
  std::int64_t buffer_start_ = 0;
  std::int64_t position_ = 0;
  std::uint64_t elements_ = 0;
};

struct GgufRecord {
  std::string name;
  Shape sizes;
  std::uint32_t type = 0;
  std::uint64_t offset = 0;
};

void check_gguf_version(std::uint32_t version, const std::string& origin) {
  if (version == 2 || version == 3) return;
  if (version == 2 << 24 || version == 3 << 24) {
    fail<CheckpointError>(origin, " is a big-endian GGUF file. Convert it with ",
                          "gguf-convert-endian, from the gguf package.");
  }
  fail<CheckpointError>(origin, " has GGUF version ", version, ", and only 2 and 3 are supported");
}

std::map<std::string, GgufValue> read_gguf_values(GgufReader& reader, std::uint64_t count) {
  if (count > kMostGgufKeys) reader.refuse("more than ", grouped(kMostGgufKeys), " keys");
  std::map<std::string, GgufValue> values;
  while (values.size() < count) {
    reader.enter("its metadata");
    std::string key = reader.string();
    reader.enter("the key '" + key.substr(0, 200) + "'");
    if (!values.emplace(std::move(key), reader.value()).second) reader.refuse("a second value");
  }
  return values;
}

GgufRecord read_gguf_record(GgufReader& reader) {
  reader.enter("its list of tensors");
  GgufRecord record{reader.string(), {}};
  reader.enter("the record of '" + record.name.substr(0, 200) + "'");
  const auto dims = reader.number<std::uint32_t>();
  if (dims > kMostDims) reader.refuse("more than ", kMostDims, " dimensions");
  record.sizes.resize(dims);
  std::generate(record.sizes.rbegin(), record.sizes.rend(),
                [&] { return reader.number<std::int64_t>(); });
  record.type = reader.number<std::uint32_t>();
  record.offset = reader.number<std::uint64_t>();
  return record;
}

[[noreturn]] void refuse_gguf_type(const GgufRecord& record, const std::string& origin) {
  static const std::map<std::uint32_t, std::string> kNames{
      {9, "Q8_1"},   {15, "Q8_K"},  {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"},
      {19, "IQ1_S"}, {21, "IQ3_S"}, {22, "IQ2_S"},   {29, "IQ1_M"},  {34, "TQ1_0"},
      {35, "TQ2_0"}, {40, "NVFP4"}, {41, "Q1_0"},    {42, "Q2_0"}};
  const auto name = kNames.find(record.type);
  fail<CheckpointError>(
      origin, " stores '", record.name, "' as ",
      name != kNames.end() ? name->second : text("the unknown type ", record.type),
      ", which is not supported. Choose a file such as Q4_K_M or Q8_0.");
}

GgufTensor gguf_tensor(const GgufRecord& record, const FilePtr& file, std::int64_t data_start) {
  check_shape(record.sizes, record.name, file->name());
  Piece piece{.file = file,
              .offset = data_start + static_cast<std::int64_t>(record.offset),
              .sizes = record.sizes};
  for (const auto& [number, dtype] : kGgufDtypes) {
    if (number == record.type) return {record.name, record.sizes, std::nullopt, {dtype, piece}};
  }
  const std::optional<BlockType> type = find_block_type(record.type);
  if (!type) refuse_gguf_type(record, file->name());
  const std::int64_t length = record.sizes.empty() ? 1 : record.sizes.back();
  if (length % type->values != 0) {
    fail<CheckpointError>(file->name(), " is damaged: the rows of '", record.name, "' have ",
                          length, " values, but ", type->name, " has blocks of ", type->values);
  }
  piece.sizes = {c10::multiply_integers(record.sizes.begin(), record.sizes.end() - 1),
                 length / type->values * type->bytes};
  return {record.name, record.sizes, type, {at::kByte, piece}};
}

void check_gguf_places(const std::vector<GgufTensor>& tensors, const ByteSource& file) {
  std::vector<std::pair<std::int64_t, const GgufTensor*>> places;
  for (const GgufTensor& tensor : tensors) {
    for (const Piece& piece : tensor.stored.pieces()) places.emplace_back(piece.offset, &tensor);
  }
  std::sort(places.begin(), places.end());
  std::int64_t end = 0;
  for (const auto& [offset, tensor] : places) {
    if (offset < end) {
      fail<CheckpointError>(file.name(), " is damaged: '", tensor->name,
                            "' overlaps another tensor");
    }
    end = offset + tensor->stored.nbytes();
    if (end > file.size()) {
      fail<CheckpointError>(file.name(), " is truncated: it has ", grouped(file.size()),
                            " bytes, and '", tensor->name, "' ends at ", grouped(end),
                            ". Download it again.");
    }
  }
}

}  // namespace

GgufHeader read_gguf_header(const FilePtr& file) {
  const std::string& origin = file->name();
  GgufReader reader(*file);
  if (reader.take(4) != "GGUF") fail<CheckpointError>(origin, " is not a GGUF file");
  check_gguf_version(reader.number<std::uint32_t>(), origin);
  const auto tensor_count = reader.number<std::uint64_t>();
  if (tensor_count > kMostTensors) reader.refuse("more than ", grouped(kMostTensors), " tensors");
  GgufHeader header{{origin, read_gguf_values(reader, reader.number<std::uint64_t>())}, {}};
  const auto* stated = header.metadata.find<std::int64_t>("general.alignment");
  const std::int64_t alignment = stated != nullptr ? *stated : kGgufDefaultAlignment;
  if (alignment <= 0 || alignment > 1 << 30 || (alignment & (alignment - 1)) != 0)
    fail<CheckpointError>(origin, " has a general.alignment that is no power of two up to 2^30");

  std::vector<GgufRecord> records;
  while (records.size() < tensor_count) {
    const std::uint64_t offset = records.emplace_back(read_gguf_record(reader)).offset;
    if (offset > std::uint64_t{1} << 60 || offset % alignment != 0)
      reader.refuse("the absurd or misaligned offset ", offset);
  }
  const std::int64_t data_start = round_up(reader.position(), alignment);
  for (const GgufRecord& record : records)
    header.tensors.push_back(gguf_tensor(record, file, data_start));
  check_gguf_places(header.tensors, *file);
  return header;
}

}  // namespace bigtorch::detail
