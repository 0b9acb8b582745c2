#include "kernels/activations.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "kernels/magnitude.h"

namespace bigtorch::detail::kernels {
namespace {

constexpr float kLargestCode = 32767;

/// Rounds one span to integers, and returns their scale.
float round_span(const float* values, int count, std::int16_t* codes) {
  // Adding this leaves no bits for a fraction, so the sum's low bits are the nearest integer.
  constexpr float kRounder = 0x1.8p23F;
  const float scale = std::max(largest_magnitude(values, count) / kLargestCode, 0x1p-126F);
  const float inverse = 1 / scale;
  for (int j = 0; j < count; ++j)
    codes[j] =
        static_cast<std::int16_t>(std::bit_cast<std::int32_t>(values[j] * inverse + kRounder));
  return scale;
}

/// The terms that a row needs, or 0 if it is not finite. The rounding error of a span grows with
/// its largest value. One term is enough while the error of the whole row is under about 1.5e-4 of
/// its typical values, so that the product is right even where the weights ignore the outliers.
int terms_needed(const float* row, std::int64_t length, int span) {
  constexpr double kMostSpread = 50;
  std::vector<float> largest(length / span);
  double squares = 0;
  for (float& value : largest) {
    value = largest_magnitude(row, span);
    squares += static_cast<double>(value) * value;
    row += span;
  }
  if (!std::isfinite(squares)) return 0;
  std::erase(largest, 0.0F);
  if (largest.empty()) return 1;
  const auto quartile = largest.begin() + std::ssize(largest) / 4;
  std::nth_element(largest.begin(), quartile, largest.end());
  return squares / static_cast<double>(largest.size()) > kMostSpread * *quartile * *quartile ? 2
                                                                                             : 1;
}

}  // namespace

bool Activations::assign(const float* input, std::int64_t rows, ParallelFor parallel) {
  const std::int64_t grain = 32768 / length_ + 1;
  std::vector<int> needed(rows);
  parallel(rows, grain, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row)
      needed[row] = terms_needed(input + row * length_, length_, span_);
  });
  row_of_term_.resize(rows);
  std::iota(row_of_term_.begin(), row_of_term_.end(), 0);
  for (std::int64_t row = 0; row < rows; ++row) {
    if (needed[row] == 0) return false;
    if (needed[row] == 2) row_of_term_.push_back(row);
  }
  const std::int64_t room = is_tiled() ? (terms() + lanes_ - 1) / lanes_ * lanes_ : terms();
  codes_ = Buffer<std::int16_t>(room * length_);
  scales_ = sums_ = Buffer<float>(room * spans_);
  parallel(terms(), grain, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t term = begin; term < end; ++term)
      store_term(term, input + row_of(term) * length_, /*remainder=*/term >= rows);
  });
  return true;
}

void Activations::store_term(std::int64_t term, const float* row, bool remainder) {
  std::array<std::int16_t, kGroup> codes{};
  std::array<float, kGroup> rest{};
  for (std::int64_t span = 0; span < spans_; ++span, row += span_) {
    float scale = round_span(row, span_, codes.data());
    if (remainder) {
      for (int j = 0; j < span_; ++j) rest[j] = row[j] - scale * static_cast<float>(codes[j]);
      scale = round_span(rest.data(), span_, codes.data());
    }
    store_span(term, span, codes.data(), scale);
  }
}

void Activations::store_span(std::int64_t term, std::int64_t span, const std::int16_t* codes,
                             float scale) {
  const std::int64_t lane = is_tiled() ? term % lanes_ : 0;
  const std::int64_t at = (term - lane) * spans_ + span * (is_tiled() ? lanes_ : 1) + lane;
  scales_.data()[at] = scale;
  sums_.data()[at] = scale * static_cast<float>(std::accumulate(codes, codes + span_, 0));
  std::int16_t* out = codes_.data() + (term - lane) * length_;
  if (is_tiled()) {
    out += span * span_ * lanes_ + 2 * lane;
    for (int j = 0; j < span_; j += 2) std::copy_n(codes + j, 2, out + j * lanes_);
    return;
  }
  // Each vector of packed codes meets its even elements first, and then its odd ones.
  const int width = 4 * lanes_;
  for (int j = 0; j < span_; j += 2) {
    const std::int64_t column = span * span_ + j;
    std::int16_t* even = out + column - (column & (width - 1)) / 2;
    even[0] = codes[j];
    even[width / 2] = codes[j + 1];
  }
}

}  // namespace bigtorch::detail::kernels
