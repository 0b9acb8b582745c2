#pragma once

// Decoding and products of packed rows on the CPU.

#include "kernels/rows.h"

namespace bigtorch::detail::kernels {

using RangeWork = std::function<void(std::int64_t begin, std::int64_t end)>;

/// Cuts [0, count) into ranges of at least `grain`, and runs `work` on them in any threads.
using ParallelFor = void (*)(std::int64_t count, std::int64_t grain, const RangeWork& work);

/// Writes rows.count × rows.length values.
void decode(const BlockRows& rows, float* out, ParallelFor parallel);

/// Writes input × rowsᵀ, of shape [input_rows, rows.count]. Each result depends only on its own row
/// of the weight and on the input, and never on how rows are shared out among calls or threads.
///
/// Returns false if the caller should decode and multiply instead: when that is faster on this CPU,
/// or when the input holds an infinity or a NaN.
[[nodiscard]] bool multiply(const BlockRows& rows, const float* input, std::int64_t input_rows,
                            float* out, ParallelFor parallel);

/// The same. It also returns false unless the length is a multiple of 32, and the group size one
/// of 16.
[[nodiscard]] bool multiply(const GroupedRows& rows, const float* input, std::int64_t input_rows,
                            float* out, ParallelFor parallel);

}  // namespace bigtorch::detail::kernels
