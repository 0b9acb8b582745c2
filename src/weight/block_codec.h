#pragma once

// The block types of GGUF, as weights.

#include <optional>
#include <string_view>

#include "bigtorch/detail/weight/packed_source.h"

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

/// The matrix whose blocks are `bytes`, of shape [rows, bytes in a row]. kernels::RowOrder says
/// what `interleaved` means.
[[nodiscard]] PackedMatrix block_matrix(const BlockType& type, LazyTensor bytes,
                                        std::int64_t interleaved = 0);

}  // namespace bigtorch::detail
