#include "formats/pytorch/numpy.h"

#include <cstring>

namespace bigtorch::detail {
namespace {

class StringSource final : public ByteSource {
 public:
  StringSource(std::string bytes, std::string name)
      : bytes_(std::move(bytes)), name_(std::move(name)) {}

  void read(std::int64_t offset, std::span<std::byte> out) const override {
    std::memcpy(out.data(), bytes_.data() + offset, out.size());
  }
  [[nodiscard]] std::int64_t size() const override { return std::ssize(bytes_); }
  [[nodiscard]] const std::string& name() const override { return name_; }

 private:
  std::string bytes_;
  std::string name_;
};

struct NumpyFields {
  Pickle::Value shape{};
  Pickle::Value dtype{};
  Pickle::Value data{};
  /// "C" for rows first, "F" for columns first.
  std::string_view order{};
};

NumpyFields numpy_fields(const Pickle& pickle, Pickle::Value array) {
  if (array.kind != Pickle::Kind::kObject) return {};
  const std::string_view called = pickle.global_name(pickle.item(array, 0), "numpy");
  const auto argument = [&](std::size_t i) { return pickle.item(pickle.item(array, 1), i); };
  const auto state = [&](std::size_t i) { return pickle.item(pickle.item(array, 2), i); };
  // Protocol 5 calls _frombuffer(data, dtype, shape, order).
  if (called == "_frombuffer")
    return {argument(2), argument(1), argument(0), pickle.string(argument(3))};
  // The others give an empty array the state (version, shape, dtype, is Fortran order, data).
  if (called == "_reconstruct")
    return {state(1), state(2), state(4), state(3).number != 0 ? "F" : "C"};
  return {};
}

/// A letter for the kind and the bytes of an element, as in "f4".
std::string_view numpy_type_code(const Pickle& pickle, Pickle::Value dtype) {
  return pickle.string(pickle.item(pickle.item(dtype, 1), 0));
}

std::optional<at::ScalarType> dtype_for_type_code(std::string_view code) {
  const std::map<std::string_view, at::ScalarType> dtypes{
      {"b1", at::kBool},         {"i1", at::kChar},          {"i2", at::kShort},
      {"i4", at::kInt},          {"i8", at::kLong},          {"u1", at::kByte},
      {"u2", at::kUInt16},       {"u4", at::kUInt32},        {"u8", at::kUInt64},
      {"f2", at::kHalf},         {"f4", at::kFloat},         {"f8", at::kDouble},
      {"c8", at::kComplexFloat}, {"c16", at::kComplexDouble}};
  const auto found = dtypes.find(code);
  return found == dtypes.end() ? std::nullopt : std::optional(found->second);
}

/// Each character of the text stands for one byte, and those from 128 on take two bytes in UTF-8.
std::string latin1_from_utf8(std::string_view text) {
  std::string bytes;
  for (std::size_t i = 0; i < text.size(); ++i) {
    unsigned byte = static_cast<unsigned char>(text[i]);
    if (byte >= 0x80 && i + 1 < text.size())
      byte = byte << 6U | (static_cast<unsigned char>(text[++i]) & 0x3FU);
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

}  // namespace

bool is_numpy_array(const Pickle& pickle, Pickle::Value value) {
  const std::string_view code = numpy_type_code(pickle, numpy_fields(pickle, value).dtype);
  return code.substr(0, 1).find_first_of("biufc") == 0;
}

LazyTensor NumpyReader::read(const std::string& name, Pickle::Value array) {
  const auto refuse = [&](const std::string& cause) {
    fail<CheckpointError>("'", name, "' in ", origin_, " is a NumPy array ", cause);
  };
  const NumpyFields fields = numpy_fields(pickle_, array);
  const std::string_view code = numpy_type_code(pickle_, fields.dtype);
  const auto dtype = dtype_for_type_code(code);
  if (!dtype) refuse(text("of the type ", code.substr(0, 8), ", which LibTorch lacks"));
  if (fields.order != "C" && fields.order != "F") refuse("in neither C nor Fortran order");
  if (pickle_.items(fields.shape).size() > kMostDims) refuse("of too many dimensions");
  // The second item of a dtype's state is its byte order.
  const bool big_endian = pickle_.string(pickle_.item(pickle_.item(fields.dtype, 2), 1)) == ">";
  Piece piece{.file = data_of(fields.data), .big_endian = big_endian};
  for (const auto size : pickle_.items(fields.shape))
    piece.sizes.push_back(size.kind == Pickle::Kind::kInteger ? size.number : -1);
  if (!checked_extent(piece.sizes, Shape(piece.sizes.size(), 0)) ||
      byte_size(piece.sizes, dtype.value()) != piece.file->size())
    refuse("whose data does not fit its shape");
  if (fields.order == "F") {
    piece.strides = dense_strides(Shape(piece.sizes.rbegin(), piece.sizes.rend()));
    std::reverse(piece.strides.begin(), piece.strides.end());
  }
  return {dtype.value(), std::move(piece)};
}

FilePtr NumpyReader::data_of(Pickle::Value bytes) {
  // Protocols below 3 have no bytes, and call _codecs.encode(text, "latin1") instead.
  const bool encoded = bytes.kind == Pickle::Kind::kObject;
  const Pickle::Value string = encoded ? pickle_.item(pickle_.item(bytes, 1), 0) : bytes;
  FilePtr& data = data_[string.kind == Pickle::Kind::kString ? string.number : -1];
  if (!data) {
    const std::string_view stored = pickle_.string(string);
    data = std::make_shared<StringSource>(encoded ? latin1_from_utf8(stored) : std::string(stored),
                                          origin_);
  }
  return data;
}

}  // namespace bigtorch::detail
