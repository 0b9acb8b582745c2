#pragma once

#include <cstdint>

namespace bigtorch::detail::kernels {

/// Two contiguous matrices: `a` is [rank, inputs] and `b` is [outputs, rank].
struct LowRank {
  const float* a;
  const float* b;
  std::int64_t inputs;
  std::int64_t rank;
  std::int64_t outputs;
};

/// Writes scale × b × a × input. For thin factors, the calls to LibTorch's own products would take
/// longer than the arithmetic.
void multiply(const LowRank& factors, float scale, const float* input, float* output);

}  // namespace bigtorch::detail::kernels
