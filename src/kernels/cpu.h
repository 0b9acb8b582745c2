#pragma once

// Decoding and products of packed rows on the CPU.

#include <functional>

#include "kernels/rows.h"

namespace bigtorch::detail::kernels {

using RangeWork = std::function<void(std::int64_t begin, std::int64_t end)>;

/// Cuts [0, count) into ranges that start at multiples of `grain`, and runs `work` on them in any
/// threads.
using ParallelFor = void (*)(std::int64_t count, std::int64_t grain, const RangeWork& work);

/// The fewest rows of this length that a thread is worth waking for. They fill whole panels.
[[nodiscard]] inline std::int64_t rows_for_thread(std::int64_t length, std::int64_t panel = 48) {
  return ((32768 - 1) / length / panel + 1) * panel;
}

/// A loop asks memory for what lies this far ahead, which is enough to cover the wait. Asking for
/// what lies past the end of a weight is harmless.
inline constexpr std::int64_t kBytesAhead = 3072;

/// So many rows of the input stay in the cache while every row of the weight meets them.
inline constexpr std::int64_t kInputsAtOnce = 128;

/// Writes rows.count × rows.length values.
void decode(const BlockRows& rows, float* out, ParallelFor parallel);
void decode(const ScaledRows& rows, float* out, ParallelFor parallel);

/// Writes input × rowsᵀ, of shape [input_rows, rows.count]. Each result depends only on its own row
/// of the weight and on the input, and never on how rows are shared out among calls or threads.
///
/// Returns false if the caller should decode and multiply instead: when that is faster on this CPU,
/// or when the input holds an infinity or a NaN.
[[nodiscard]] bool multiply(const BlockRows& rows, const float* input, std::int64_t input_rows,
                            float* out, ParallelFor parallel);

/// The same in fp32. It returns false only on a CPU whose vectors we do not use.
[[nodiscard]] bool multiply(const ScaledRows& rows, const float* input, std::int64_t input_rows,
                            float* out, ParallelFor parallel);

/// The same. A result does not depend on the input's other rows either.
[[nodiscard]] bool multiply(const HalfRows& rows, const float* input, std::int64_t input_rows,
                            float* out, ParallelFor parallel);

/// Whether that product is faster on this CPU than LibTorch's, where the types match.
[[nodiscard]] bool is_faster_on_halves(FloatType type, std::int64_t input_rows);

/// Transposes a matrix of nibbles, given as `rows` × `columns` words whose nibbles are in AWQ's
/// order: 0, 2, 4, 6, 1, 3, 5, 7. Those of the result are in order. `rows` is a multiple of 8.
void transpose_awq(const std::uint32_t* words, std::int64_t rows, std::int64_t columns,
                   std::uint32_t* out);

}  // namespace bigtorch::detail::kernels
