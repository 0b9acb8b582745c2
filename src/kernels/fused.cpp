// Highway compiles this file once for each target, by including it again.

#include "kernels/fused.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "kernels/buffer.h"
#include "kernels/magnitude.h"

// As in vector_kernels.cpp.
#define HWY_DISABLED_TARGETS ~(HWY_AVX2 | HWY_SSE4 | HWY_NEON | HWY_EMU128 | HWY_SCALAR)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/fused.cpp"
#include <hwy/foreach_target.h>
// This must follow foreach_target.h.
#include <hwy/highway.h>

#ifndef BIGTORCH_FUSED_SHARED
#define BIGTORCH_FUSED_SHARED
namespace bigtorch::detail::kernels {
namespace {

/// The loops take this many codes at a time.
constexpr int kStep = 32;

/// The input of a product, in the form that the loops read.
struct FusedInput {
  std::int64_t rows;
  Buffer<float> values;
  /// The sum of each group of each row, which is what a zero multiplies.
  std::vector<float> sums;
  /// The group of each column.
  std::vector<std::uint32_t> groups;
};

/// Writes the results of the weight's rows from `begin` to `end`.
using FusedLoop = void (*)(const ScaledRows& rows, const FusedInput& input, std::int64_t begin,
                           std::int64_t end, float* out);

/// Whether the codes are integers with half their range added.
[[maybe_unused]] bool are_integers(const ScaledRows& rows) {
  const int count = 1 << rows.bits;
  const int half = count / 2;
  for (int code = 0; code < count; ++code) {
    if (rows.table[code] != static_cast<float>(code - half)) return false;
  }
  return true;
}

[[maybe_unused]] bool are_e4m3(const ScaledRows& rows) {
  for (int code = 0; code < 127; ++code) {
    const int steps = code < 8 ? code : (8 + code % 8) << (code / 8 - 1);
    const float value = static_cast<float>(steps) / 512;
    if (rows.table[code] != value || rows.table[code + 128] != -value) return false;
  }
  return std::isnan(rows.table[127]) && std::isnan(rows.table[255]);
}

}  // namespace
}  // namespace bigtorch::detail::kernels
#endif

HWY_BEFORE_NAMESPACE();
namespace bigtorch::detail::kernels::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
FusedLoop loop_for(const ScaledRows& /*rows*/) { return nullptr; }
#else
#include "kernels/fused_loops.inc"
#endif

}  // namespace
}  // namespace bigtorch::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bigtorch::detail::kernels {
namespace {

HWY_EXPORT(loop_for);

/// Where the loop for these rows expects a column of the input.
std::int64_t place_of(const ScaledRows& rows, std::int64_t column) {
  if (rows.bits != 4 || rows.groups != nullptr) return column;
  // The lanes take the low nibbles of every other byte, and then their high nibbles.
  const bool is_high = (column % 2 == 1) != rows.high_nibble_first;
  const std::int64_t byte = column % 16 / 2;
  return column - column % 16 + byte % 2 * 8 + (is_high ? 4 : 0) + byte / 2;
}

FusedInput arranged(const ScaledRows& rows, const float* input, std::int64_t input_rows) {
  FusedInput result{input_rows, Buffer<float>(input_rows * rows.length), {}, {}};
  result.groups.resize(rows.length);
  const auto last = static_cast<std::uint32_t>(rows.group_count - 1);
  for (std::int64_t i = 0, group = 0; i < rows.length; ++i) {
    if (i == (group + 1) * rows.group_size) ++group;
    // The groups were checked when the file was opened, but a source may change after that.
    result.groups[i] =
        std::min(static_cast<std::uint32_t>(rows.groups != nullptr ? rows.groups[i] : group), last);
  }
  for (std::int64_t row = 0; row < input_rows; ++row, input += rows.length) {
    std::vector<double> sums(rows.group_count);
    for (std::int64_t i = 0; i < rows.length; ++i) {
      result.values.data()[row * rows.length + place_of(rows, i)] = input[i];
      sums[result.groups[i]] += input[i];
    }
    result.sums.insert(result.sums.end(), sums.begin(), sums.end());
  }
  return result;
}

}  // namespace

void widen_halves(const std::uint16_t* halves, std::int64_t count, float* out) {
  // Without branches, the compiler uses vectors.
  for (std::int64_t i = 0; i < count; ++i) {
    const int size = halves[i] & 0x7FFF;
    const int is_subnormal = -static_cast<int>(size < 0x400);
    const int is_special = -static_cast<int>(size >= 0x7C00);
    const int normal = ((size << 13) + (112 << 23)) | (is_special & 0x7F800000);
    const int subnormal = std::bit_cast<int>(static_cast<float>(size) * 0x1p-24F);
    out[i] = std::bit_cast<float>((halves[i] & 0x8000) << 16 | (subnormal & is_subnormal) |
                                  (normal & ~is_subnormal));
  }
}

bool has_fused_product(const ScaledRows& rows) {
  return HWY_DYNAMIC_DISPATCH(loop_for)(rows) != nullptr;
}

bool multiply_fused(const ScaledRows& rows, const float* input, std::int64_t input_rows, float* out,
                    ParallelFor parallel) {
  const FusedLoop loop = HWY_DYNAMIC_DISPATCH(loop_for)(rows);
  if (loop == nullptr) return false;
  // A sum may be 2^31 times its result until the unit is applied, and must not overflow.
  const auto is_moderate = [](float value) { return std::abs(value) < 0x1p64F; };
  if (!std::all_of(input, input + input_rows * rows.length, is_moderate)) return false;
  const FusedInput ready = arranged(rows, input, input_rows);
  parallel(rows.count, 65536 / rows.length + 1,
           [&](std::int64_t begin, std::int64_t end) { loop(rows, ready, begin, end, out); });
  return true;
}

}  // namespace bigtorch::detail::kernels
#endif
