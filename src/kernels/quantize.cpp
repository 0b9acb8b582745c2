#include "kernels/quantize.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "kernels/layouts.h"
#include "kernels/magnitude.h"

namespace bigtorch::detail::kernels {
namespace {

constexpr float kLargestHalf = 65504;

/// The nearest integer to a number below 2^22 in size. Unlike std::round, compilers vectorise this.
float nearest(float value) { return (value + 0x1.8p23F) - 0x1.8p23F; }

/// Stores the nearest fp16 to a number from 0 to kLargestHalf, and returns that fp16.
float store_half(float value, std::uint8_t* bytes) {
  const auto bits = std::bit_cast<std::uint32_t>(value) & 0x7FFFFFFF;
  const auto half = static_cast<std::uint16_t>(
      value < 0x1p-14F ? static_cast<std::uint32_t>(nearest(value * 0x1p24F))
                       : ((bits + 0xFFF + (bits >> 13 & 1)) >> 13) - (112 << 10));
  std::memcpy(bytes, &half, sizeof half);
  return half_at(bytes);
}

float inverse_or_zero(float value) { return value > 0x1p-100F ? 1 / value : 0; }

/// A number for each group of a Q4_K block. Working on all eight at once lets the loops vectorise.
using PerGroup = std::array<float, 8>;
using Columns = std::array<PerGroup, kGroup>;

/// The sixteen levels `scale * code - offset` of each group, and the squared error that they give.
struct Levels {
  PerGroup scale{};
  PerGroup offset{};
  PerGroup error{};

  /// Takes the groups in which `other` is better.
  void improve(const Levels& other) {
    for (int g = 0; g < 8; ++g) {
      if (other.error[g] >= error[g]) continue;
      scale[g] = other.scale[g];
      offset[g] = other.offset[g];
      error[g] = other.error[g];
    }
  }
};

/// Gives each value its nearest level, and measures the error.
Columns assign_codes(const Columns& values, Levels& levels) {
  Columns codes;
  PerGroup inverse;
  PerGroup error{};
  const PerGroup scale = levels.scale;
  const PerGroup offset = levels.offset;
  std::transform(scale.begin(), scale.end(), inverse.begin(), inverse_or_zero);
  for (int j = 0; j < kGroup; ++j) {
    _Pragma("GCC unroll 1") for (int g = 0; g < 8; ++g) {
      const float shifted = values[j][g] + offset[g];
      codes[j][g] = std::min(std::max(nearest(shifted * inverse[g]), 0.0F), 15.0F);
      const float miss = scale[g] * codes[j][g] - shifted;
      error[g] += miss * miss;
    }
  }
  levels.error = error;
  return codes;
}

/// The levels that fit these codes best, by least squares. The format has no negative offsets.
Levels fit_levels(const Columns& values, const Columns& codes) {
  PerGroup sum_c{};
  PerGroup sum_cc{};
  PerGroup sum_v{};
  PerGroup sum_cv{};
  for (int j = 0; j < kGroup; ++j) {
    _Pragma("GCC unroll 1") for (int g = 0; g < 8; ++g) {
      sum_c[g] += codes[j][g];
      sum_cc[g] += codes[j][g] * codes[j][g];
      sum_v[g] += values[j][g];
      sum_cv[g] += codes[j][g] * values[j][g];
    }
  }
  Levels levels;
  for (int g = 0; g < 8; ++g) {
    const float slope = (kGroup * sum_cv[g] - sum_c[g] * sum_v[g]) *
                        inverse_or_zero(kGroup * sum_cc[g] - sum_c[g] * sum_c[g]);
    levels.offset[g] = std::max((slope * sum_c[g] - sum_v[g]) / kGroup, 0.0F);
    levels.scale[g] =
        std::max((sum_cv[g] + levels.offset[g] * sum_c[g]) * inverse_or_zero(sum_cc[g]), 0.0F);
  }
  return levels;
}

/// Starts from levels that cover each group's range more or less tightly, and refits each start.
Levels best_levels(const Columns& values) {
  PerGroup low{};
  PerGroup high = values[0];
  for (const PerGroup& column : values) {
    for (int g = 0; g < 8; ++g) {
      low[g] = std::min(low[g], column[g]);
      high[g] = std::max(high[g], column[g]);
    }
  }
  Levels best;
  best.error.fill(INFINITY);
  for (const float steps : {15.0F, 14.3F, 14.65F, 15.35F, 15.7F, 16.1F}) {
    Levels start;
    for (int g = 0; g < 8; ++g) {
      start.scale[g] = (high[g] - low[g]) / steps;
      start.offset[g] = -low[g] - start.scale[g] * (steps - 15) / 2;
    }
    Levels fitted = fit_levels(values, assign_codes(values, start));
    assign_codes(values, fitted);
    best.improve(fitted);
  }
  return best;
}

/// The best levels near `ideal` whose scale and offset are 6-bit multiples of the block's units.
Levels storable_levels(const Columns& values, const Levels& ideal, float scale_unit,
                       float offset_unit) {
  const auto multiple = [](float value, float unit, float nudge) {
    return unit * std::clamp(nearest(value * inverse_or_zero(unit) + nudge), 0.0F, 63.0F);
  };
  Levels best;
  best.error.fill(INFINITY);
  for (const float scale_nudge : {-0.499F, 0.499F}) {
    for (const float offset_nudge : {-0.499F, 0.499F}) {
      Levels near;
      for (int g = 0; g < 8; ++g) {
        near.scale[g] = multiple(ideal.scale[g], scale_unit, scale_nudge);
        near.offset[g] = multiple(ideal.offset[g], offset_unit, offset_nudge);
      }
      assign_codes(values, near);
      best.improve(near);
    }
  }
  return best;
}

/// The reverse of Q4_K::six_bits, whose word lies at `word` and whose nibbles start at bit `shift`.
void store_six_bits(const PerGroup& values, float unit, std::uint8_t* word, std::uint8_t* nibbles,
                    int shift) {
  for (int g = 0; g < 4; ++g) {
    const auto earlier = static_cast<int>(nearest(values[g] * inverse_or_zero(unit)));
    const auto later = static_cast<int>(nearest(values[g + 4] * inverse_or_zero(unit)));
    word[g] = earlier | later >> 4 << 6;
    nibbles[g] |= (later & 15) << shift;
  }
}

bool quantize_q4_k_block(const float* source, std::uint8_t* block) {
  if (!(largest_magnitude(source, Q4_K::kValues) <= 32 * kLargestHalf)) return false;
  Columns values;
  for (int j = 0; j < kGroup; ++j) {
    for (int g = 0; g < 8; ++g) values[j][g] = source[g * kGroup + j];
  }
  std::memset(block, 0, Q4_K::kBytes);
  const Levels ideal = best_levels(values);
  const auto unit = [](const PerGroup& numbers, std::uint8_t* bytes) {
    const float largest = *std::max_element(numbers.begin(), numbers.end());
    // Small fp16 numbers are coarse. Rounded down, they would leave the largest out of reach.
    return store_half(largest > 0 ? std::min(largest / 63 + 0x1p-25F, kLargestHalf) : 0, bytes);
  };
  const float scale_unit = unit(ideal.scale, block + Q4_K::kScaleAt);
  const float offset_unit = unit(ideal.offset, block + Q4_K::kOffsetAt);
  Levels levels = storable_levels(values, ideal, scale_unit, offset_unit);
  store_six_bits(levels.scale, scale_unit, block + 4, block + 12, 0);
  store_six_bits(levels.offset, offset_unit, block + 8, block + 12, 4);
  const Columns codes = assign_codes(values, levels);
  for (int g = 0; g < 8; ++g) {
    const Field field = Q4_K::low(g);
    for (int j = 0; j < kGroup; ++j)
      block[field.at + j] |= static_cast<int>(codes[j][g]) << field.shift;
  }
  return true;
}

}  // namespace

bool quantize_q8_0(const float* values, std::int64_t count, std::uint8_t* blocks) {
  for (; count > 0; count -= kGroup, values += kGroup, blocks += Q8_0::kBytes) {
    const float scale = largest_magnitude(values, kGroup) / 127;
    if (!(scale <= kLargestHalf)) return false;
    store_half(scale, blocks + Q8_0::kScaleAt);
    const float inverse = inverse_or_zero(scale);
    std::array<std::int8_t, kGroup> codes;
    for (int j = 0; j < kGroup; ++j) {
      // Halves round away from zero, as in llama.cpp.
      const float exact = values[j] * inverse;
      codes[j] = static_cast<std::int8_t>(exact + std::copysign(0x1.fffffep-2F, exact));
    }
    std::memcpy(blocks + Q8_0::low(0).at, codes.data(), kGroup);
  }
  return true;
}

bool quantize_q4_k(const float* values, std::int64_t count, std::uint8_t* blocks) {
  for (; count > 0; count -= Q4_K::kValues, values += Q4_K::kValues, blocks += Q4_K::kBytes) {
    if (!quantize_q4_k_block(values, blocks)) return false;
  }
  return true;
}

}  // namespace bigtorch::detail::kernels
