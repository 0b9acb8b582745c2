#pragma once

// One GGUF file: "GGUF", a version, two counts, the keys and values, a record for each tensor, and
// then the tensors' data at aligned offsets. All numbers are little-endian.

#include <array>

#include "formats/formats.h"
#include "weight/block_codec.h"

namespace bigtorch::detail {

inline constexpr std::int64_t kGgufDefaultAlignment = 32;

/// The types of a value, in the order of their numbers in a file.
enum class GgufKind : std::uint32_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kText,
  kArray,
  kU64,
  kI64,
  kF64,
};

/// The numbers of the tensor types that are plain dtypes.
inline constexpr std::array<std::pair<std::uint32_t, at::ScalarType>, 8> kGgufDtypes{{
    {0, at::kFloat},
    {1, at::kHalf},
    {24, at::kChar},
    {25, at::kShort},
    {26, at::kInt},
    {27, at::kLong},
    {28, at::kDouble},
    {30, at::kBFloat16},
}};

struct GgufTensor {
  std::string name;
  /// In LibTorch's order, which is the reverse of the file's.
  Shape sizes;
  /// Set if the tensor is quantised.
  std::optional<BlockType> type;
  /// Its values or, if it is quantised, its bytes in the shape [rows, bytes in a row].
  LazyTensor stored;
};

struct GgufHeader {
  GgufMetadata metadata;
  std::vector<GgufTensor> tensors;
};

/// Checks that every tensor lies within the file, apart from the others.
[[nodiscard]] GgufHeader read_gguf_header(const FilePtr& file);

}  // namespace bigtorch::detail
