#include "formats/rearranged.h"

#include <cstring>

#include "bigtorch/detail/io/chunk.h"
#include "kernels/cpu.h"
#include "weight/scaled_codec.h"

namespace bigtorch::detail {
namespace {

/// Each step of a transposition passes over the whole matrix in the file, so steps are large.
constexpr std::int64_t kTransposedAtOnce = 1 << 18;

class ComputedRows final : public ByteSource {
 public:
  ComputedRows(std::string name, std::int64_t rows, std::int64_t row_bytes, std::int64_t step_rows,
               std::function<at::Tensor(RowRange)> compute)
      : name_(std::move(name)),
        rows_(rows),
        row_bytes_(row_bytes),
        step_rows_(step_rows),
        compute_(std::move(compute)) {}

  [[nodiscard]] const std::string& name() const override { return name_; }
  [[nodiscard]] std::int64_t size() const override { return rows_ * row_bytes_; }

  void read(std::int64_t offset, std::span<std::byte> out) const override {
    const c10::InferenceMode no_autograd;
    const Unintercepted plain;
    const std::int64_t end = divide_up(offset + std::ssize(out), row_bytes_);
    for (std::int64_t row = offset / row_bytes_; row < end; row += step_rows_) {
      const at::Tensor values = compute_({row, std::min(row + step_rows_, end)}).contiguous();
      const std::size_t skipped = std::max<std::int64_t>(offset - row * row_bytes_, 0);
      const std::size_t count = std::min(values.nbytes() - skipped, out.size());
      std::memcpy(out.data(), static_cast<const std::byte*>(values.data_ptr()) + skipped, count);
      out = out.subspan(count);
    }
  }

 private:
  std::string name_;
  std::int64_t rows_;
  std::int64_t row_bytes_;
  std::int64_t step_rows_;
  std::function<at::Tensor(RowRange)> compute_;
};

/// Reads through the page cache, since the next columns lie in the same pages.
at::Tensor read_columns(const LazyTensor& matrix, RowRange columns) {
  const Piece* piece = matrix.verbatim();
  if (piece == nullptr) return read_here(matrix.narrow(1, columns.begin, columns.size()));
  const std::int64_t rows = matrix.sizes()[0];
  const std::int64_t element = dtype_byte_size(matrix.scalar_type());
  const std::int64_t stride = matrix.sizes()[1] * element;
  const std::int64_t width = columns.size() * element;
  // One more read costs about as much as copying this gap does.
  const std::int64_t step = stride - width > 8 * kKiB ? 1 : 128 * kKiB / stride + 1;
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
                           std::int64_t columns, std::function<at::Tensor(RowRange)> compute,
                           std::int64_t step) {
  auto source = std::make_shared<ComputedRows>(origin.pieces()[0].file->name(), rows,
                                               columns * dtype_byte_size(dtype), step / columns + 2,
                                               std::move(compute));
  return {dtype, {.file = std::move(source), .sizes = {rows, columns}}};
}

LazyTensor transposed_as_read(const LazyTensor& matrix) {
  return computed_matrix(
      matrix, matrix.scalar_type(), matrix.sizes()[1], matrix.sizes()[0],
      [matrix](RowRange rows) { return read_columns(matrix, rows).t(); }, kTransposedAtOnce);
}

LazyTensor awq_rows(const LazyTensor& words) {
  const std::int64_t length = words.sizes()[0];
  const auto compute = [words, length](RowRange rows) {
    const at::Tensor stored = read_columns(words, {rows.begin / 8, divide_up(rows.end, 8)});
    const at::Tensor result = at::empty({stored.size(1) * 8, length / 8}, at::kInt);
    kernels::transpose_awq(static_cast<const std::uint32_t*>(stored.data_ptr()), length,
                           stored.size(1), static_cast<std::uint32_t*>(result.data_ptr()));
    return result.narrow(0, rows.begin % 8, rows.size());
  };
  return computed_matrix(words, at::kInt, words.sizes()[1] * 8, length / 8, compute,
                         kTransposedAtOnce);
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
