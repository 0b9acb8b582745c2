#pragma once

#include <cstdint>

#include "kernels/cpu.h"

namespace bigtorch::detail::kernels {

/// Two contiguous matrices: `a` is [rank, inputs] and `b` is [outputs, rank].
struct LowRank {
  const float* a;
  const float* b;
  std::int64_t inputs;
  std::int64_t rank;
  std::int64_t outputs;
};

/// Adds scale × b × a × input to `output`. For thin factors, the calls to LibTorch's own products
/// would take longer than the arithmetic.
void add_low_rank(const LowRank& factors, float scale, const float* input, float* output,
                  ParallelFor parallel);

}  // namespace bigtorch::detail::kernels
