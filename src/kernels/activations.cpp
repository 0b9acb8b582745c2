#include "kernels/activations.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

namespace bigtorch::detail::kernels {

/// The terms that a row needs, or 0 if it is not finite. The rounding error of a span grows with
/// its largest value. One term is enough while the error of the whole row is under about 1.5e-4 of
/// its typical values, so that the product is right even where the weights ignore the outliers.
int Activations::terms_needed(const float* row) const {
  constexpr double kMostSpread = 50;
  std::vector<float> largest(spans_);
  vectors_.measure(row, spans_, span_, largest.data());
  double squares = 0;
  for (const double value : largest) squares += value * value;
  if (!std::isfinite(squares)) return 0;
  std::erase(largest, 0.0F);
  if (largest.empty()) return 1;
  const auto quartile = largest.begin() + std::ssize(largest) / 4;
  std::nth_element(largest.begin(), quartile, largest.end());
  return squares / static_cast<double>(largest.size()) > kMostSpread * *quartile * *quartile ? 2
                                                                                             : 1;
}

bool Activations::assign(const float* input, std::int64_t rows, ParallelFor parallel) {
  const std::int64_t grain = 32768 / length_ + 1;
  std::vector<int> needed(rows);
  parallel(rows, grain, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row)
      needed[row] = terms_needed(input + row * length_);
  });
  rows_ = rows;
  row_of_term_.resize(rows);
  std::iota(row_of_term_.begin(), row_of_term_.end(), 0);
  for (std::int64_t row = 0; row < rows; ++row) {
    if (needed[row] == 0) return false;
    if (needed[row] == 2) row_of_term_.push_back(row);
  }
  const int lanes = vectors_.lanes;
  const std::int64_t room = is_tiled() ? (terms() + lanes - 1) / lanes * lanes : terms();
  codes_ = Buffer<std::int16_t>(room * length_);
  scales_ = sums_ = Buffer<float>(room * spans_);
  parallel(terms(), grain, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t term = begin; term < end; ++term)
      store_term(term, input + row_of(term) * length_);
  });
  return true;
}

void Activations::round_term(std::int64_t term, const float* row, std::int16_t* codes,
                             float* scales, float* sums) const {
  vectors_.round_spans(row, spans_, span_, codes, scales, sums);
  if (term < rows_) return;
  std::vector<float> rest(length_);
  vectors_.expand({codes, scales, nullptr}, spans_, span_, rest.data());
  std::transform(row, row + length_, rest.begin(), rest.begin(), std::minus());
  vectors_.round_spans(rest.data(), spans_, span_, codes, scales, sums);
}

void Activations::store_term(std::int64_t term, const float* row) {
  const std::int64_t lanes = vectors_.lanes;
  const std::int64_t lane = is_tiled() ? term % lanes : 0;
  std::int16_t* codes = codes_.data() + (term - lane) * length_;
  float* scales = scales_.data() + (term - lane) * spans_;
  float* sums = sums_.data() + (term - lane) * spans_;
  if (!is_tiled()) {
    round_term(term, row, codes, scales, sums);
    return vectors_.put_evens_first(codes, length_);
  }
  std::vector<std::int16_t> own_codes(length_);
  std::vector<float> own_scales(spans_);
  std::vector<float> own_sums(spans_);
  round_term(term, row, own_codes.data(), own_scales.data(), own_sums.data());
  for (std::int64_t j = 0; j < length_; j += 2)
    std::copy_n(own_codes.data() + j, 2, codes + j * lanes + 2 * lane);
  for (std::int64_t s = 0; s < spans_; ++s) {
    scales[s * lanes + lane] = own_scales[s];
    sums[s * lanes + lane] = own_sums[s];
  }
}

}  // namespace bigtorch::detail::kernels
