#pragma once

// The inner loops of cpu.cpp, which are compiled once for each instruction set.

#include "kernels/cpu.h"

namespace bigtorch::detail::kernels {

/// The rows of a weight that VectorKernels::multiply_panel takes at once.
inline constexpr int kPanelRows = 16;

/// The codes of one row.
struct CodeRow {
  const std::uint8_t* data;
  /// A row that will be needed soon, to be fetched into the cache meanwhile.
  const std::uint8_t* ahead;
  std::int64_t length;
};

struct CodeRows : BlockRows {
  std::int64_t row_bytes = 0;
  /// The rows that cover kBytesAhead.
  std::int64_t ahead = 0;

  [[nodiscard]] BIGTORCH_ANYWHERE CodeRow at(std::int64_t index) const {
    return {data + order.stored(index) * row_bytes, data + order.stored(index + ahead) * row_bytes,
            length};
  }
};

/// Numbers in the form `scale * code - offset`. Activations have no offsets, and give in their
/// place the sum of each span's values, which is what a weight's offset multiplies.
struct Scaled {
  const std::int16_t* codes;
  const float* scales;
  /// Null for a weight that has none.
  const float* offsets;
};

/// The loops for one layout.
struct RowKernels {
  /// Writes the scale of each span, and its offset if the layout has any.
  void (*read_scales)(const CodeRow& row, float* scales, float* offsets);
  /// Adds to `out` the products of some rows with one term of the input.
  void (*add_dots)(const CodeRows& rows, std::int64_t begin, std::int64_t end, const Scaled& input,
                   float* out);
  /// Writes the codes, with each group of 32 starting `stride` after the one before.
  void (*unpack)(const CodeRow& row, std::int16_t* codes, std::int64_t stride);
};

struct VectorKernels {
  /// The floats in one vector.
  int lanes;
  /// Whether multiply_panel beats a BLAS on fp32 values however many rows the input has.
  bool beats_blas;
  RowKernels (*for_block_type)(std::uint32_t type);
  /// Writes the largest magnitude in each span, which is a NaN if the span has one.
  void (*measure)(const float* values, std::int64_t spans, int span, float* largest);
  /// Writes a finite row of the input in the form of Scaled, with its codes in order.
  void (*round_spans)(const float* values, std::int64_t spans, int span, std::int16_t* codes,
                      float* scales, float* sums);
  /// Reorders a row's codes for add_dots. Each vector of packed codes meets its even elements
  /// first, and then its odd ones.
  void (*put_evens_first)(std::int16_t* codes, std::int64_t count);
  /// Writes the values of one row.
  void (*expand)(const Scaled& row, std::int64_t spans, int span, float* values);
  /// Multiplies a panel by one or two tiles of the input, and writes [kPanelRows, tiles, lanes]
  /// sums. A panel's codes are laid out as [group, row, 32], and its scales as [row, span].
  void (*multiply_panel)(const Scaled& panel, const Scaled& input, int tiles, std::int64_t spans,
                         int span, float* sums);
};

/// Those of the best instruction set that this CPU has. Null if we have none for it.
[[nodiscard]] const VectorKernels* vector_kernels();

}  // namespace bigtorch::detail::kernels
