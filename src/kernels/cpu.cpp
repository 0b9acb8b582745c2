#include "kernels/cpu.h"

#include <algorithm>

#include "kernels/activations.h"
#include "kernels/vector_kernels.h"

namespace bigtorch::detail::kernels {
namespace {

/// Packed rows, with the loops for their layout.
struct Matrix : CodeRows {
  Matrix(const BlockRows& rows, const VectorKernels& vectors)
      : CodeRows{rows}, vectors(vectors), kernels(vectors.for_block_type(rows.type)) {
    with_layout(type, [&]<class Layout>(Layout /*layout*/) {
      row_bytes = length / Layout::kValues * Layout::kBytes;
      ahead = kBytesAhead / row_bytes + 1;
      span = Layout::kSpan;
      has_offsets = Layout::kOffsetAt >= 0;
    });
  }

  [[nodiscard]] std::int64_t spans() const { return length / span; }

  const VectorKernels& vectors;
  RowKernels kernels;
  int span = 0;
  bool has_offsets = false;
};

/// One thread's room for unpacked rows, in the form that VectorKernels::multiply_panel takes.
class Panel {
 public:
  Panel(const Matrix& matrix, std::int64_t rows)
      : matrix_(matrix),
        rows_(rows),
        codes_(rows * matrix.length),
        scales_(rows * matrix.spans()),
        offsets_(rows * matrix.spans()) {}

  void unpack(std::int64_t slot, std::int64_t index) {
    const CodeRow row = matrix_.at(index);
    const std::int64_t at = slot * matrix_.spans();
    matrix_.kernels.read_scales(row, scales_.data() + at, offsets_.data() + at);
    matrix_.kernels.unpack(row, codes_.data() + slot * kGroup, rows_ * kGroup);
  }

  [[nodiscard]] Scaled view() const {
    return {codes_.data(), scales_.data(), matrix_.has_offsets ? offsets_.data() : nullptr};
  }

 private:
  const Matrix& matrix_;
  std::int64_t rows_;
  Buffer<std::int16_t> codes_;
  Buffer<float> scales_;
  Buffer<float> offsets_;
};

/// For few terms, codes go from the packed bytes straight into each sum.
void add_dots(const Matrix& matrix, const Activations& input, std::int64_t begin, std::int64_t end,
              float* out) {
  // Later terms find the rows in the cache, and the first finds them asked for.
  const std::int64_t step = input.terms() == 1 ? end - begin : matrix.ahead;
  for (std::int64_t first = begin; first < end; first += step) {
    for (std::int64_t term = 0; term < input.terms(); ++term)
      matrix.kernels.add_dots(matrix, first, std::min(first + step, end), input.at(term),
                              out + input.row_of(term) * matrix.count);
  }
}

/// For more terms, each panel is unpacked once and meets all of them.
void add_panels(const Matrix& matrix, const Activations& input, std::int64_t begin,
                std::int64_t end, float* out) {
  const int lanes = matrix.vectors.lanes;
  Panel panel(matrix, kPanelRows);
  Buffer<float> sums(std::int64_t{2} * kPanelRows * lanes);
  for (std::int64_t first = begin; first < end; first += kPanelRows) {
    const std::int64_t rows = std::min<std::int64_t>(kPanelRows, end - first);
    for (std::int64_t slot = 0; slot < rows; ++slot) panel.unpack(slot, first + slot);
    for (std::int64_t term = 0; term < input.terms(); term += 2 * lanes) {
      const std::int64_t terms = std::min<std::int64_t>(2 * lanes, input.terms() - term);
      const int tiles = terms > lanes ? 2 : 1;
      matrix.vectors.multiply_panel(panel.view(), input.at(term), tiles, matrix.spans(),
                                    matrix.span, sums.data());
      for (std::int64_t lane = 0; lane < terms; ++lane) {
        float* results = out + input.row_of(term + lane) * matrix.count + first;
        for (std::int64_t slot = 0; slot < rows; ++slot)
          results[slot] += sums.data()[slot * tiles * lanes + lane];
      }
    }
  }
}

bool multiply_matrix(const Matrix& matrix, const float* input, std::int64_t input_rows, float* out,
                     ParallelFor parallel) {
  constexpr std::int64_t kFewRows = 32;
  if (input_rows > kFewRows && !matrix.vectors.beats_blas) return false;
  Activations activations(matrix.length, matrix.span, matrix.vectors);
  for (std::int64_t first = 0; first < input_rows; first += kInputsAtOnce) {
    const std::int64_t rows = std::min(kInputsAtOnce, input_rows - first);
    if (!activations.assign(input + first * matrix.length, rows, parallel)) return false;
    float* results = out + first * matrix.count;
    std::fill_n(results, rows * matrix.count, 0.0F);
    parallel(matrix.count, rows_for_thread(matrix.length, kPanelRows),
             [&](std::int64_t begin, std::int64_t end) {
               (activations.is_tiled() ? add_panels : add_dots)(matrix, activations, begin, end,
                                                                results);
             });
  }
  return true;
}

void decode_without_vectors(const BlockRows& rows, std::int64_t begin, std::int64_t end,
                            float* out) {
  with_layout(rows.type, [&]<class Layout>(Layout /*layout*/) {
    for (std::int64_t row = begin; row < end; ++row) {
      const std::uint8_t* data = rows.row<Layout>(row);
      for (std::int64_t first = 0; first < rows.length; first += 8)
        decode_eight<Layout>(data, first, out + row * rows.length + first);
    }
  });
}

}  // namespace

void decode(const BlockRows& rows, float* out, ParallelFor parallel) {
  if (rows.length == 0) return;
  const VectorKernels* vectors = vector_kernels();
  parallel(rows.count, rows_for_thread(rows.length), [&](std::int64_t begin, std::int64_t end) {
    if (vectors == nullptr) return decode_without_vectors(rows, begin, end, out);
    const Matrix matrix(rows, *vectors);
    Panel panel(matrix, 1);
    for (std::int64_t row = begin; row < end; ++row) {
      panel.unpack(0, row);
      vectors->expand(panel.view(), matrix.spans(), matrix.span, out + row * rows.length);
    }
  });
}

bool multiply(const BlockRows& rows, const float* input, std::int64_t input_rows, float* out,
              ParallelFor parallel) {
  const VectorKernels* vectors = vector_kernels();
  return vectors != nullptr && rows.length > 0 &&
         multiply_matrix(Matrix(rows, *vectors), input, input_rows, out, parallel);
}

}  // namespace bigtorch::detail::kernels
