#include "formats/composite/rearranged.h"

#include <cstring>

#include "bigtorch/detail/io/chunk.h"
#include "kernels/cpu.h"
#include "weight/scaled_codec.h"

namespace bigtorch::detail {
namespace {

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

LazyTensor transposed_as_read(const LazyTensor& matrix) {
  const auto compute = [matrix](RowRange rows, RowRange columns) {
    return read_columns(matrix.narrow(0, columns.begin, columns.size()), rows).t();
  };
  return computed_in_tiles(matrix, matrix.scalar_type(), matrix.sizes()[1], matrix.sizes()[0],
                           compute);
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
  return computed_in_tiles(words, at::kInt, words.sizes()[1] * 8, words.sizes()[0] / 8, compute);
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
  return computed_tensor(words, at::kByte, {rows, words.sizes()[0]}, compute);
}

}  // namespace bigtorch::detail
