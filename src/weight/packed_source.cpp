#include "bigtorch/detail/weight/packed_source.h"

#include <ATen/ops/empty.h>
#include <c10/util/ParallelGuard.h>

#include <cstring>

namespace bigtorch::detail {
namespace {

/// The most that one step of a read decodes, or reads only to pick elements out of.
constexpr std::int64_t kPackedStepBytes = 1 << 20;

std::span<std::byte> bytes_in(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

void read_piece_into(const Piece& piece, const at::Tensor& target) {
  if (!piece.file) return (void)target.copy_(piece.view_of_memory());
  const std::int64_t element = target.element_size();
  if (!piece.big_endian && is_dense(piece.sizes, piece.strides) && target.is_contiguous())
    return piece.file->read(piece.offset, bytes_in(target));
  const std::int64_t span = extent(piece.sizes, piece.strides);
  if (span * element <= kPackedStepBytes) {
    const at::Tensor stored = at::empty({span}, target.options());
    const std::span<std::byte> bytes = bytes_in(stored);
    piece.file->read(piece.offset, bytes);
    for (auto at = bytes.begin(); piece.big_endian && at != bytes.end(); at += element)
      std::reverse(at, at + element);
    return (void)target.copy_(stored.as_strided(piece.sizes, piece.strides));
  }
  const auto reach = [&](std::size_t d) { return (piece.sizes[d] - 1) * piece.strides[d]; };
  std::size_t dim = 0;
  for (std::size_t d = 1; d < piece.sizes.size(); ++d) dim = reach(d) > reach(dim) ? d : dim;
  const std::int64_t half = piece.sizes[dim] / 2;
  for (const RowRange range : {RowRange{0, half}, RowRange{half, piece.sizes[dim]}}) {
    Piece part = piece;
    part.narrow(dim, range.begin, range.size(), target.scalar_type());
    read_piece_into(part, target.narrow(static_cast<std::int64_t>(dim), range.begin, range.size()));
  }
}

}  // namespace

at::Tensor read_on_this_thread(const LazyTensor& tensor) {
  const Unintercepted plain;
  at::Tensor values = at::empty(tensor.sizes(), tensor.scalar_type());
  for (const Piece& piece : tensor.pieces()) {
    at::Tensor target = values;
    for (std::int64_t d = 0; d < target.dim(); ++d)
      target = target.narrow(d, piece.start_index[d], piece.sizes[d]);
    read_piece_into(piece, target);
  }
  return values;
}

void PackedSource::read(std::int64_t offset, std::span<std::byte> out) const {
  const Unintercepted plain;
  // Several threads read at once already, so the kernels should not start a team for each.
  const c10::ParallelGuard one_thread(true);
  const std::int64_t row_bytes = byte_size({matrix_.row_length}, at::kFloat);
  while (!out.empty()) {
    const std::int64_t skipped = offset % row_bytes;
    const std::int64_t wanted = std::min(skipped + std::ssize(out), skipped + kPackedStepBytes);
    StoredRows stored;
    stored.rows.begin = offset / row_bytes;
    stored.rows.end = stored.rows.begin + (wanted + row_bytes - 1) / row_bytes;
    for (std::size_t part = 0; part < matrix_.parts.size(); ++part) {
      const RowRange rows = matrix_.codec->rows_needed(part, stored.rows);
      stored.parts.push_back(
          read_on_this_thread(matrix_.parts[part].narrow(0, rows.begin, rows.size())));
    }
    const at::Tensor values = at::empty({stored.rows.size(), matrix_.row_length}, at::kFloat);
    matrix_.codec->decode(stored, values);
    const std::size_t taken = std::min(out.size(), values.nbytes() - skipped);
    std::memcpy(out.data(), bytes_in(values).data() + skipped, taken);
    out = out.subspan(taken);
    offset += static_cast<std::int64_t>(taken);
  }
}

}  // namespace bigtorch::detail
