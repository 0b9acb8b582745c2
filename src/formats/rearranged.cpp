#include "formats/rearranged.h"

#include <cstring>

#include "bigtorch/detail/io/chunk.h"
#include "kernels/cpu.h"
#include "weight/scaled_codec.h"

namespace bigtorch::detail {
namespace {

/// The elements that are computed at once, so few that all the readers' temporary memory is small.
constexpr std::int64_t kTileElements = 1 << 14;
/// Each step of a transposition passes over the whole matrix in the file, so it takes many rows.
constexpr std::int64_t kTransposedRows = 1024;

using ComputeTile = std::function<at::Tensor(RowRange rows, RowRange columns)>;

/// A matrix that is computed in steps of some rows, each of which is cut into tiles.
class ComputedRows final : public ByteSource {
 public:
  ComputedRows(std::string name, at::ScalarType dtype, std::int64_t rows, std::int64_t columns,
               bool in_whole_rows, ComputeTile compute)
      : name_(std::move(name)),
        element_(dtype_byte_size(dtype)),
        rows_(rows),
        columns_(columns),
        in_whole_rows_(in_whole_rows),
        compute_(std::move(compute)) {}

  [[nodiscard]] const std::string& name() const override { return name_; }
  [[nodiscard]] std::int64_t size() const override { return rows_ * columns_ * element_; }

  void read(std::int64_t offset, std::span<std::byte> out) const override {
    const c10::InferenceMode no_autograd;
    const Unintercepted plain;
    const std::int64_t end = divide_up(offset + std::ssize(out), columns_ * element_);
    const std::int64_t step = in_whole_rows_ ? kTileElements / columns_ + 2 : kTransposedRows;
    for (std::int64_t row = offset / (columns_ * element_); row < end; row += step) {
      const RowRange rows{row, std::min(row + step, end)};
      const std::int64_t width =
          in_whole_rows_ ? columns_ : kTileElements / std::max<std::int64_t>(rows.size(), 8);
      for (std::int64_t column = 0; column < columns_; column += width)
        copy_tile(rows, {column, std::min(column + width, columns_)}, offset, out);
    }
  }

 private:
  /// Writes what `out`, which starts at `offset`, has of the tile.
  void copy_tile(RowRange rows, RowRange columns, std::int64_t offset,
                 std::span<std::byte> out) const {
    const at::Tensor tile = compute_(rows, columns).contiguous();
    const std::int64_t width = columns.size() * element_;
    const auto* from = static_cast<const std::byte*>(tile.const_data_ptr());
    for (std::int64_t row = rows.begin; row < rows.end; ++row, from += width) {
      const std::int64_t start = (row * columns_ + columns.begin) * element_ - offset;
      const std::int64_t begin = std::max<std::int64_t>(start, 0);
      const std::int64_t end = std::min<std::int64_t>(start + width, std::ssize(out));
      if (begin < end) std::memcpy(out.data() + begin, from + (begin - start), end - begin);
    }
  }

  std::string name_;
  std::int64_t element_;
  std::int64_t rows_;
  std::int64_t columns_;
  bool in_whole_rows_;
  ComputeTile compute_;
};

LazyTensor tiled_matrix(const LazyTensor& origin, at::ScalarType dtype, std::int64_t rows,
                        std::int64_t columns, bool in_whole_rows, ComputeTile compute) {
  auto source = std::make_shared<ComputedRows>(origin.pieces()[0].file->name(), dtype, rows,
                                               columns, in_whole_rows, std::move(compute));
  return {dtype, {.file = std::move(source), .sizes = {rows, columns}}};
}

/// Reads through the page cache, since the next columns lie in the same pages.
at::Tensor read_columns(const LazyTensor& matrix, RowRange columns) {
  const Piece* piece = matrix.verbatim();
  if (piece == nullptr) return read_here(matrix.narrow(1, columns.begin, columns.size()));
  const std::int64_t rows = matrix.sizes()[0];
  const std::int64_t element = dtype_byte_size(matrix.scalar_type());
  const std::int64_t stride = matrix.sizes()[1] * element;
  const std::int64_t width = columns.size() * element;
  // One more read costs about as much as copying this gap does.
  const std::int64_t step = stride - width > 8 * kKiB ? 1 : 96 * kKiB / stride + 1;
  std::vector<std::byte> buffer((std::min(step, rows) - 1) * stride + width);
  at::Tensor result = at::empty({rows, columns.size()}, matrix.scalar_type());
  auto* out = static_cast<std::byte*>(result.data_ptr());
  for (std::int64_t first = 0; first < rows; first += step) {
    const std::int64_t count = std::min(step, rows - first);
    piece->file->read(piece->offset + first * stride + columns.begin * element,
                      std::span(buffer).first((count - 1) * stride + width));
    for (std::int64_t i = 0; i < count; ++i)
      std::memcpy(out + (first + i) * width, buffer.data() + i * stride, width);
  }
  return result;
}

}  // namespace

at::Tensor read_here(const LazyTensor& tensor) {
  at::Tensor result = at::empty(tensor.sizes(), tensor.scalar_type());
  transfer_now({tensor, result}, "a part of a quantised weight");
  return result;
}

LazyTensor computed_matrix(const LazyTensor& origin, at::ScalarType dtype, std::int64_t rows,
                           std::int64_t columns, std::function<at::Tensor(RowRange)> compute) {
  return tiled_matrix(origin, dtype, rows, columns, /*in_whole_rows=*/true,
                      [compute = std::move(compute)](RowRange some, RowRange /*all columns*/) {
                        return compute(some);
                      });
}

LazyTensor transposed_as_read(const LazyTensor& matrix) {
  const auto compute = [matrix](RowRange rows, RowRange columns) {
    return read_columns(matrix.narrow(0, columns.begin, columns.size()), rows).t();
  };
  return tiled_matrix(matrix, matrix.scalar_type(), matrix.sizes()[1], matrix.sizes()[0],
                      /*in_whole_rows=*/false, compute);
}

LazyTensor awq_rows(const LazyTensor& words) {
  const auto compute = [words](RowRange rows, RowRange columns) {
    const at::Tensor stored = read_columns(words.narrow(0, 8 * columns.begin, 8 * columns.size()),
                                           {rows.begin / 8, divide_up(rows.end, 8)});
    const at::Tensor result = at::empty({stored.size(1) * 8, columns.size()}, at::kInt);
    kernels::transpose_awq(static_cast<const std::uint32_t*>(stored.data_ptr()), stored.size(0),
                           stored.size(1), static_cast<std::uint32_t*>(result.data_ptr()));
    return result.narrow(0, rows.begin % 8, rows.size());
  };
  return tiled_matrix(words, at::kInt, words.sizes()[1] * 8, words.sizes()[0] / 8,
                      /*in_whole_rows=*/false, compute);
}

LazyTensor unpacked_zeros(const LazyTensor& words, int bits, std::int64_t rows, ZeroCoding coding) {
  const auto compute = [words, bits, coding](RowRange wanted) {
    // Whatever their bits, 32 codes fill whole words.
    const RowRange needed{wanted.begin / 32 * bits, divide_up(wanted.end * bits, 32)};
    at::Tensor zeros = unpack_codes(read_columns(words, needed), bits, needed.size() * 32 / bits);
    if (coding == ZeroCoding::kAwqOrder) zeros = zeros.unflatten(1, {-1, 2, 4}).mT().flatten(1);
    // A zero of 0 is stored as -1, which has all its bits set.
    if (coding == ZeroCoding::kLessOne) zeros = zeros.add(1).bitwise_and_((1 << bits) - 1);
    return zeros.narrow(1, wanted.begin % 32, wanted.size()).t().to(at::kByte);
  };
  return computed_matrix(words, at::kByte, rows, words.sizes()[0], compute);
}

}  // namespace bigtorch::detail
