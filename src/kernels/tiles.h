#pragma once

// The product in fp32 that serves any number of input rows, for weights that are floats or that are
// decoded into floats a little at a time.

#include "kernels/cpu.h"

namespace bigtorch::detail::kernels {

/// Writes the values of a row from column `begin`, which is a multiple of 32, up to `end`. It may
/// write on to the next such multiple.
using DecodeColumns =
    std::function<void(std::int64_t row, std::int64_t begin, std::int64_t end, float* values)>;

struct FloatRows {
  /// Rows of fp16 or bf16 are read from `data`. For fp32 they come from a decoder, and `data` only
  /// says what to fetch into the cache.
  FloatType type;
  const std::uint8_t* data;
  std::int64_t count;
  std::int64_t length;
  std::int64_t row_bytes;
  /// Each thread makes its own.
  std::function<DecodeColumns()> make_decoder{};
  /// As in HalfRows.
  bool types_match = false;
};

/// As in cpu.h. A result does not depend on the input's other rows.
[[nodiscard]] bool multiply(const FloatRows& rows, const float* input, std::int64_t input_rows,
                            float* out, ParallelFor parallel);

}  // namespace bigtorch::detail::kernels
