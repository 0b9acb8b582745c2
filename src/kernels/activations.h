#pragma once

// The input of a product as 16-bit integers, which a CPU multiplies twice as fast as floats.

#include <vector>

#include "kernels/buffer.h"
#include "kernels/cpu.h"
#include "kernels/vector_kernels.h"

namespace bigtorch::detail::kernels {

/// Each row of the input becomes one *term*: integers with a scale for each span. A row whose
/// outliers would blur their neighbours gets a second term, which holds what the first rounded off.
///
/// A few terms are kept one after another, for RowKernels::add_dots. More are interleaved in
/// *tiles*, a term to each lane of a vector, for VectorKernels::multiply_panel.
class Activations {
 public:
  static constexpr std::int64_t kMostUntiled = 4;

  Activations(std::int64_t length, int span, const VectorKernels& vectors)
      : length_(length), span_(span), spans_(length / span), vectors_(vectors) {}

  /// Returns false if the input holds an infinity or a NaN.
  [[nodiscard]] bool assign(const float* input, std::int64_t rows, ParallelFor parallel);

  [[nodiscard]] std::int64_t terms() const { return std::ssize(row_of_term_); }
  [[nodiscard]] std::int64_t row_of(std::int64_t term) const { return row_of_term_[term]; }
  [[nodiscard]] bool is_tiled() const { return terms() > kMostUntiled; }

  /// A term or, if they are tiled, the tile that starts with it.
  [[nodiscard]] Scaled at(std::int64_t term) const {
    return {codes_.data() + term * length_, scales_.data() + term * spans_,
            sums_.data() + term * spans_};
  }

 private:
  [[nodiscard]] int terms_needed(const float* row) const;
  void round_term(std::int64_t term, const float* row, std::int16_t* codes, float* scales,
                  float* sums) const;
  void store_term(std::int64_t term, const float* row);

  std::int64_t length_;
  int span_;
  std::int64_t spans_;
  const VectorKernels& vectors_;
  std::int64_t rows_ = 0;
  std::vector<std::int64_t> row_of_term_;
  Buffer<std::int16_t> codes_;
  Buffer<float> scales_;
  Buffer<float> sums_;
};

}  // namespace bigtorch::detail::kernels
