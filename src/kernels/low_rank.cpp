#include "kernels/low_rank.h"

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <vector>

#include "kernels/cpu.h"

HWY_BEFORE_NAMESPACE();
namespace bigtorch::detail::kernels {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

/// Reading the factors is the limit, so the vectors that every CPU has are wide enough.
HWY_INLINE float thin_dot(const float* left, const float* right, std::int64_t count) {
  const hn::CappedTag<float, 4> tag;
  const auto lanes = static_cast<std::int64_t>(hn::Lanes(tag));
  const auto term = [&](std::int64_t at) {
    return hn::Mul(hn::LoadU(tag, left + at), hn::LoadU(tag, right + at));
  };
  auto sums = hn::Zero(tag);
  std::int64_t i = 0;
  for (; i + 4 * lanes <= count; i += 4 * lanes) {
    // The factors come from memory, and are too short for the CPU to learn to read ahead.
    hwy::Prefetch(left + i + kBytesAhead / sizeof(float));
    sums = hn::Add(sums, hn::Add(hn::Add(term(i), term(i + lanes)),
                                 hn::Add(term(i + 2 * lanes), term(i + 3 * lanes))));
  }
  for (; i + lanes <= count; i += lanes) sums = hn::Add(sums, term(i));
  float sum = hn::GetLane(hn::SumOfLanes(tag, sums));
  for (; i < count; ++i) sum += left[i] * right[i];
  return sum;
}

void start_fetching(const float* matrix) {
  for (std::int64_t at = 0; at < kBytesAhead; at += 64) hwy::Prefetch(matrix + at / sizeof(float));
}

}  // namespace

void multiply(const LowRank& factors, float scale, const float* input, float* output) {
  const auto [a, b, inputs, rank, outputs] = factors;
  start_fetching(a);
  start_fetching(b);
  std::vector<float> hidden(rank);
  for (std::int64_t row = 0; row < rank; ++row)
    hidden[row] = thin_dot(a + row * inputs, input, inputs);
  for (std::int64_t row = 0; row < outputs; ++row)
    output[row] = scale * thin_dot(b + row * rank, hidden.data(), rank);
}

}  // namespace bigtorch::detail::kernels
HWY_AFTER_NAMESPACE();
