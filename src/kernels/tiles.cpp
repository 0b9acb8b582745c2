// Highway compiles this file once for each target, by including it again.
//
// Each result is one vector of sums, which takes the columns in a fixed order and is added up at
// the end. So its bits are the same however the work around it is cut.

#include "kernels/tiles.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>

#include "kernels/buffer.h"

// Bit 6 is HWY_AVX3_ZEN4, which multiplies pairs of bf16. Highway 1.0.3 lacks that name.
#define HWY_DISABLED_TARGETS \
  ~(1 << 6 | HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_NEON | HWY_EMU128 | HWY_SCALAR)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/tiles.cpp"
#include <hwy/foreach_target.h>
// This must follow foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace bigtorch::detail::kernels::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
bool multiply_tiles(const FloatRows& /*rows*/, const float* /*input*/, std::int64_t /*input_rows*/,
                    float* /*out*/, ParallelFor /*parallel*/) {
  return false;
}
bool beats_libtorch(FloatType /*type*/, std::int64_t /*input_rows*/) { return false; }
#else
constexpr int kMostLanes = 16;
#include "kernels/vectors.inc"
// This uses the file above.
#include "kernels/tiles.inc"
#endif

}  // namespace
}  // namespace bigtorch::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bigtorch::detail::kernels {

HWY_EXPORT(multiply_tiles);
HWY_EXPORT(beats_libtorch);

bool is_faster_on_halves(FloatType type, std::int64_t input_rows) {
  return HWY_DYNAMIC_DISPATCH(beats_libtorch)(type, input_rows);
}

bool multiply(const FloatRows& rows, const float* input, std::int64_t input_rows, float* out,
              ParallelFor parallel) {
  if (rows.length == 0) return false;
  for (std::int64_t first = 0; first < input_rows; first += kInputsAtOnce) {
    if (!HWY_DYNAMIC_DISPATCH(multiply_tiles)(rows, input + first * rows.length,
                                              std::min(kInputsAtOnce, input_rows - first),
                                              out + first * rows.count, parallel))
      return false;
  }
  return true;
}

bool multiply(const HalfRows& rows, const float* input, std::int64_t input_rows, float* out,
              ParallelFor parallel) {
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(rows.data);
  return multiply(
      FloatRows{rows.type, bytes, rows.count, rows.length, 2 * rows.length, {}, rows.types_match},
      input, input_rows, out, parallel);
}

}  // namespace bigtorch::detail::kernels
#endif
