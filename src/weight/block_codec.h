#pragma once

// The block types of GGUF, as weights.

#include <optional>
#include <string_view>

#include "bigtorch/checkpoint/lazy_tensor.h"

namespace bigtorch::detail {

struct BlockType {
  /// Its number in a GGUF file.
  std::uint32_t number = 0;
  std::string_view name{};
  /// The values in one block, and the bytes that hold them.
  std::int64_t values = 0;
  std::int64_t bytes = 0;
};

/// Nothing if we cannot decode this type.
[[nodiscard]] std::optional<BlockType> find_block_type(std::uint32_t number);

/// A tensor as blocks.
struct Blocks {
  BlockType type;
  /// Of the shape [rows, bytes in a row].
  LazyTensor bytes;
};

/// The fp32 tensor of this shape that the blocks stand for. Errors call it `name`.
/// kernels::RowOrder says what `interleaved` means.
[[nodiscard]] LazyTensor decoded(const Blocks& blocks, at::IntArrayRef sizes,
                                 const std::string& name, std::int64_t interleaved = 0);

}  // namespace bigtorch::detail
