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
  constexpr std::int64_t kVectorTargets = HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_NEON;
  const std::int64_t supported = hwy::SupportedTargets();
  const auto seed = torch::randint(1 << 30, {}, at::kLong).item<std::int64_t>();
  for (const std::int64_t target : {HWY_AVX3, HWY_AVX2, HWY_SSE4, HWY_NEON, 0LL}) {
    if ((supported & target) != target) continue;
    SCOPED_TRACE(target);
    // Better targets have lower bits. A kernel that lacks this one falls back to the next.
    hwy::DisableTargets(kVectorTargets & (target - 1));
    torch::manual_seed(seed);
    check(target != 0);
  }
  hwy::DisableTargets(0);
}

}  // namespace bigtorch
