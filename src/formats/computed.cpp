#include "formats/computed.h"

#include <cstring>

#include "bigtorch/detail/io/chunk.h"

namespace bigtorch::detail {
namespace {

/// Each step of a transposition passes over the whole matrix in the file, so it takes many rows.
constexpr std::int64_t kTransposedRows = 1024;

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
    const std::int64_t end = (offset + std::ssize(out) - 1) / (columns_ * element_) + 1;
    const std::int64_t step = in_whole_rows_ ? kComputedAtOnce / columns_ + 2 : kTransposedRows;
    for (std::int64_t row = offset / (columns_ * element_); row < end; row += step) {
      const RowRange rows{row, std::min(row + step, end)};
      const std::int64_t width =
          in_whole_rows_ ? columns_ : kComputedAtOnce / std::max<std::int64_t>(rows.size(), 8);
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

LazyTensor tiled_tensor(const LazyTensor& origin, at::ScalarType dtype, at::IntArrayRef sizes,
                        bool in_whole_rows, ComputeTile compute) {
  const std::int64_t rows = sizes.empty() ? 1 : sizes[0];
  auto source = std::make_shared<ComputedRows>(origin.pieces()[0].file->name(), dtype, rows,
                                               c10::multiply_integers(sizes) / rows, in_whole_rows,
                                               std::move(compute));
  return {dtype, {.file = std::move(source), .sizes = {sizes.begin(), sizes.end()}}};
}

}  // namespace

at::Tensor read_here(const LazyTensor& tensor) {
  at::Tensor result = at::empty(tensor.sizes(), tensor.scalar_type());
  transfer_now({tensor, result}, "a part of a weight");
  return result;
}

at::Tensor read_rows_here(const LazyTensor& tensor, RowRange rows) {
  return read_here(tensor.dim() == 0 ? tensor : tensor.narrow(0, rows.begin, rows.size()));
}

LazyTensor computed_tensor(const LazyTensor& origin, at::ScalarType dtype, at::IntArrayRef sizes,
                           std::function<at::Tensor(RowRange)> compute) {
  return tiled_tensor(origin, dtype, sizes, /*in_whole_rows=*/true,
                      [compute = std::move(compute)](RowRange rows, RowRange /*all columns*/) {
                        return compute(rows);
                      });
}

LazyTensor computed_in_tiles(const LazyTensor& origin, at::ScalarType dtype, std::int64_t rows,
                             std::int64_t columns, ComputeTile compute) {
  return tiled_tensor(origin, dtype, {rows, columns}, /*in_whole_rows=*/false, std::move(compute));
}

}  // namespace bigtorch::detail
