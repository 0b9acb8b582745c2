#pragma once

// What the kernels are given. Nothing in this folder includes LibTorch, so it compiles in seconds.

#include <cstdint>

#include "kernels/layouts.h"

namespace bigtorch::detail::kernels {

enum class FloatType : std::uint8_t { kFloat, kHalf, kBFloat16 };

/// Rows of fp16 or bf16 numbers.
struct HalfRows {
  FloatType type = FloatType::kBFloat16;
  const std::uint16_t* data = nullptr;
  std::int64_t count = 0;
  std::int64_t length = 0;
  /// Whether the input of a product was of the same type before it became fp32.
  bool types_match = false;
};

/// Says which stored row each row of a weight is.
struct RowOrder {
  /// The first row that is wanted, counted from the first that is stored.
  std::int64_t first = 0;
  /// If not 0, the rows come in runs of this many, and the file alternates between the first and
  /// the second half of each run. GGUF stores the heads of Llama's q and k so.
  std::int64_t interleaved = 0;

  [[nodiscard]] BIGTORCH_ANYWHERE std::int64_t stored(std::int64_t row) const {
    row += first;
    if (interleaved == 0) return row;
    const std::int64_t within = row % interleaved;
    return row - within + (2 * within < interleaved ? 2 * within : 2 * within - interleaved + 1);
  }
};

/// Rows of one of GGUF's block types, at any address.
struct BlockRows {
  /// One of the numbers in BIGTORCH_BLOCK_TYPES.
  std::uint32_t type = 0;
  const std::uint8_t* data = nullptr;
  std::int64_t count = 0;
  /// The values in a row, which is a whole number of blocks.
  std::int64_t length = 0;
  RowOrder order{};

  template <class Layout>
  [[nodiscard]] BIGTORCH_ANYWHERE const std::uint8_t* row(std::int64_t index) const {
    return data + order.stored(index) * (length / Layout::kValues * Layout::kBytes);
  }
};

/// The rectangles of a weight that share a scale. Those at the edges may be smaller.
struct ScaleBlocks {
  std::int64_t rows = 1;
  std::int64_t columns = 1;
  /// The blocks begin anew after this many rows, as they do for each expert of a stack.
  std::int64_t matrix_rows = 1;

  /// The row of the scales that a row of the weight uses.
  [[nodiscard]] std::int64_t row_of(std::int64_t row) const {
    if (rows == 1) return row;
    return row / matrix_rows * ((matrix_rows + rows - 1) / rows) + row % matrix_rows / rows;
  }
};

/// An exponent is a byte e that stands for 2^(e - 127).
enum class ScaleType : std::uint8_t { kFloat, kHalf, kBFloat16, kExponent };

/// Rows of codes that index a table. A value is `(table[code] - table[zero]) * scale * factor`.
struct ScaledRows {
  /// From 1 to 8. A row is a stream of bits, the lowest first, unless high_nibble_first is set.
  int bits = 8;
  bool high_nibble_first = false;
  const float* table = nullptr;
  const std::uint8_t* data = nullptr;
  /// The number in the whole weight of the first of these rows.
  std::int64_t first = 0;
  std::int64_t count = 0;
  std::int64_t length = 0;
  std::int64_t row_bytes = 0;
  /// A *group* is the columns of one block. They are neighbours, unless `groups` has the group of
  /// each column.
  ScaleBlocks blocks{};
  std::int64_t group_count = 0;
  const std::int32_t* groups = nullptr;
  /// Both start with those of the first row. Without zeros, nothing is subtracted.
  ScaleType scale_type = ScaleType::kFloat;
  const void* scales = nullptr;
  const std::uint8_t* zeros = nullptr;
  float factor = 1;
};

}  // namespace bigtorch::detail::kernels
