#pragma once

// What the kernels are given. Nothing in this folder includes LibTorch, so it compiles in seconds.

#include <cstdint>
#include <functional>

#include "kernels/layouts.h"

namespace bigtorch::detail::kernels {

enum class FloatType : std::uint8_t { kFloat, kHalf, kBFloat16 };

/// Rows of fp16 or bf16 numbers.
struct HalfRows {
  FloatType type = FloatType::kBFloat16;
  const std::uint16_t* data = nullptr;
  std::int64_t count = 0;
  std::int64_t length = 0;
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

/// Rows of integer codes whose scales are kept elsewhere. A value is `scale * code - offset`.
struct GroupedRows {
  /// With 8 bits a code is a signed byte. With 4, each byte holds two indices into `table`, the
  /// earlier one in its low nibble.
  int bits = 8;
  CodeTable table{0x0706050403020100, 0x0F0E0D0C0B0A0908};
  const std::uint8_t* data = nullptr;
  std::int64_t count = 0;
  std::int64_t length = 0;
  /// This many neighbours share a scale and an offset. The last group of a row may be shorter.
  std::int64_t group_size = 0;
  /// Writes the scale and the offset of each group of a row. Several threads call it at once, and
  /// it must not throw.
  std::function<void(std::int64_t row, float* scales, float* offsets)> read_scales{};
};

/// Rows of codes that index a table. A value is `(table[code] - zero) * scale * factor`.
struct ScaledRows {
  /// From 1 to 8. A row is a stream of bits, the lowest first, unless high_nibble_first is set.
  int bits = 8;
  bool high_nibble_first = false;
  const float* table = nullptr;
  const std::uint8_t* data = nullptr;
  std::int64_t count = 0;
  std::int64_t length = 0;
  std::int64_t row_bytes = 0;
  /// This many neighbours share a scale and a zero, unless `groups` has the group of each column.
  std::int64_t group_size = 0;
  std::int64_t group_count = 0;
  const std::int32_t* groups = nullptr;
  float factor = 1;
  /// As in GroupedRows.
  std::function<void(std::int64_t row, float* scales, float* zeros)> read_scales{};
};

}  // namespace bigtorch::detail::kernels
