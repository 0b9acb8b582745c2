#include "kernels/cpu.h"

#include <algorithm>

#include "kernels/activations.h"
#include "kernels/vector_kernels.h"

namespace bigtorch::detail::kernels {
namespace {

/// Either kind of packed rows, with the loops for its layout.
struct Matrix {
  const VectorKernels& vectors;
  RowKernels kernels;
  const std::uint8_t* data;
  std::int64_t count;
  std::int64_t length;
  std::int64_t row_bytes;
  int span;
  bool has_offsets;
  CodeTable table;
  RowOrder order{};
  const GroupedRows* grouped = nullptr;

  [[nodiscard]] std::int64_t spans() const { return length / span; }

  [[nodiscard]] CodeRow row(std::int64_t index) const {
    // Far enough to cover the latency of memory.
    const std::int64_t ahead = std::min(index + (row_bytes < 2048 ? 2 : 1), count - 1);
    return {data + order.stored(index) * row_bytes, data + order.stored(ahead) * row_bytes, length,
            table};
  }

  void read_scales(std::int64_t index, const CodeRow& codes, float* scales, float* offsets) const {
    if (grouped == nullptr) return kernels.read_scales(codes, scales, offsets);
    grouped->read_scales(index, scales, offsets);
    // Going backwards repeats each group's numbers for its spans without overwriting any unread.
    const std::int64_t repeats = grouped->group_size / span;
    for (std::int64_t group = (spans() - 1) / repeats; group >= 0; --group) {
      const std::int64_t copies = std::min(repeats, spans() - group * repeats);
      std::fill_n(scales + group * repeats, copies, float{scales[group]});
      std::fill_n(offsets + group * repeats, copies, float{offsets[group]});
    }
  }
};

Matrix matrix_of(const BlockRows& rows, const VectorKernels& vectors) {
  Matrix matrix{vectors,     vectors.for_block_type(rows.type),
                rows.data,   rows.count,
                rows.length, 0,
                0,           false,
                {},          rows.order};
  with_layout(rows.type, [&]<class Layout>(Layout /*layout*/) {
    matrix.row_bytes = rows.length / Layout::kValues * Layout::kBytes;
    matrix.span = Layout::kSpan;
    matrix.has_offsets = Layout::kOffsetAt >= 0;
    matrix.table = Layout::table();
  });
  return matrix;
}

/// One thread's room for unpacked rows, in the form that VectorKernels::multiply_panel takes.
class Panel {
 public:
  Panel(const Matrix& matrix, std::int64_t rows)
      : matrix_(matrix),
        rows_(rows),
        codes_(rows * matrix.length),
        scales_(rows * matrix.spans()),
        offsets_(rows * matrix.spans()) {}

  void read_scales(std::int64_t slot, std::int64_t index, const CodeRow& row) {
    const std::int64_t at = slot * matrix_.spans();
    matrix_.read_scales(index, row, scales_.data() + at, offsets_.data() + at);
  }

  void unpack(std::int64_t slot, std::int64_t index) {
    const CodeRow row = matrix_.row(index);
    read_scales(slot, index, row);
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
  const std::int64_t spans = matrix.spans();
  const bool joins = matrix.grouped != nullptr;
  Panel panel(matrix, joins ? 1 : 0);
  Buffer<float> factors(joins ? spans : 0);
  for (std::int64_t index = begin; index < end; ++index) {
    const CodeRow row = matrix.row(index);
    if (joins) panel.read_scales(0, index, row);
    for (std::int64_t term = 0; term < input.terms(); ++term) {
      Scaled values = input.at(term);
      float& result = out[input.row_of(term) * matrix.count + index];
      if (joins) {
        result -= matrix.vectors.join_scales(panel.view(), values, spans, factors.data());
        values.scales = factors.data();
      }
      result += matrix.kernels.dot(row, values);
    }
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
  if (matrix.length == 0 || (input_rows > kFewRows && !matrix.vectors.beats_blas)) return false;
  Activations activations(matrix.length, matrix.span, matrix.vectors.lanes);
  for (std::int64_t first = 0; first < input_rows; first += kInputsAtOnce) {
    const std::int64_t rows = std::min(kInputsAtOnce, input_rows - first);
    if (!activations.assign(input + first * matrix.length, rows, parallel)) return false;
    float* results = out + first * matrix.count;
    std::fill_n(results, rows * matrix.count, 0.0F);
    parallel(matrix.count, rows_for_thread(matrix.length),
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
    const Matrix matrix = matrix_of(rows, *vectors);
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
  return vectors != nullptr &&
         multiply_matrix(matrix_of(rows, *vectors), input, input_rows, out, parallel);
}

bool multiply(const GroupedRows& rows, const float* input, std::int64_t input_rows, float* out,
              ParallelFor parallel) {
  const VectorKernels* vectors = vector_kernels();
  if (vectors == nullptr || rows.length % kGroup != 0 || rows.group_size % 16 != 0) return false;
  const Matrix matrix{.vectors = *vectors,
                      .kernels = rows.bits == 8 ? vectors->bytes : vectors->nibbles,
                      .data = rows.data,
                      .count = rows.count,
                      .length = rows.length,
                      .row_bytes = rows.length * rows.bits / 8,
                      .span = 16,
                      .has_offsets = true,
                      .table = rows.table,
                      .grouped = &rows};
  return multiply_matrix(matrix, input, input_rows, out, parallel);
}

}  // namespace bigtorch::detail::kernels
