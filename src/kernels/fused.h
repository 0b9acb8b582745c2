#pragma once

// Products in fp32 that decode ScaledRows in vector registers. Each row of the input takes a pass
// over the codes, so they suit an input of few rows.

#include "kernels/cpu.h"

namespace bigtorch::detail::kernels {

/// Whether there is a loop for these rows on this CPU.
[[nodiscard]] bool has_fused_product(const ScaledRows& rows);

/// As `multiply`. It returns false if there is no loop, or the input has a NaN or a number from
/// 2^64 on.
[[nodiscard]] bool multiply_fused(const ScaledRows& rows, const float* input,
                                  std::int64_t input_rows, float* out, ParallelFor parallel);

/// Converts fp16 numbers, several times faster than LibTorch's portable code does.
void widen_halves(const std::uint16_t* halves, std::int64_t count, float* out);

}  // namespace bigtorch::detail::kernels
