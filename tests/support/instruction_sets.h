#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>
#include <torch/torch.h>

#include <cstdint>
#include <functional>

namespace bigtorch {

/// Runs `check` with the kernels of each instruction set that this CPU has. Each run draws the
/// same random numbers, so that a test's cases do not depend on how many sets there are.
inline void for_each_instruction_set(const std::function<void(bool has_vectors)>& check) {
  const std::int64_t supported = hwy::SupportedTargets();
  const auto seed = torch::randint(1 << 30, {}, at::kLong).item<std::int64_t>();
  // Better targets have lower bits, so the first here stands for the best that the CPU has.
  for (const std::int64_t best : {1LL, HWY_AVX3, HWY_AVX2, HWY_SSE4, HWY_SCALAR}) {
    if (best != 1 && best != HWY_SCALAR && (supported & best) == 0) continue;
    SCOPED_TRACE(best);
    // A kernel that lacks this target falls back to the next.
    hwy::SetSupportedTargetsForTest(best == HWY_SCALAR ? HWY_EMU128 | HWY_SCALAR
                                                       : supported & -best);
    torch::manual_seed(seed);
    check(best != HWY_SCALAR);
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace bigtorch
