#include "kernels/low_rank.h"

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <vector>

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

/// Adds scale × matrix × vector to `output`.
void add_thin_product(const float* matrix, std::int64_t rows, std::int64_t length, float scale,
                      const float* vector, float* output, ParallelFor parallel) {
  // Below this, waking another thread takes longer than its help saves.
  constexpr std::int64_t kFewValues = 16384;
  parallel(rows, rows * length < kFewValues ? rows : (rows + 1) / 2,
           [=](std::int64_t begin, std::int64_t end) {
             for (std::int64_t at = 0; at < kBytesAhead; at += 64)
               hwy::Prefetch(matrix + begin * length + at / sizeof(float));
             for (std::int64_t row = begin; row < end; ++row)
               output[row] += scale * thin_dot(matrix + row * length, vector, length);
           });
}

}  // namespace

void add_low_rank(const LowRank& factors, float scale, const float* input, float* output,
                  ParallelFor parallel) {
  const auto [a, b, inputs, rank, outputs] = factors;
  std::vector<float> hidden(rank);
  add_thin_product(a, rank, inputs, 1, input, hidden.data(), parallel);
  add_thin_product(b, outputs, rank, scale, hidden.data(), output, parallel);
}

}  // namespace bigtorch::detail::kernels
HWY_AFTER_NAMESPACE();
