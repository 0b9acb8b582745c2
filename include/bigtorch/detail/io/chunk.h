#pragma once

// The unit of reading: a bounded part of a tensor and where it goes.

#include <ATen/core/Tensor.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "bigtorch/checkpoint/lazy_tensor.h"
#include "bigtorch/detail/core/accelerator.h"
#include "bigtorch/detail/core/cast.h"
#include "bigtorch/detail/io/file.h"
#include "bigtorch/detail/io/staging.h"

namespace bigtorch::detail {

/// Copies in runs so short that ATen starts no thread team, which would fight the model's own.
inline void copy_on_this_thread(const at::Tensor& to, const at::Tensor& from,
                                const std::string& name) {
  constexpr std::int64_t kGrain = 32768;
  for_each_slab(from.sizes(), at::kByte, kGrain - 1, [&](const auto& cut) {
    const at::Tensor run = cut(from);
    check_cast(run, to.scalar_type(), name);
    cut(to).copy_(run);
  });
}

/// A strided block of elements, and the part of a tensor that it fills.
struct Chunk {
  Piece piece;
  at::ScalarType dtype;
  at::Tensor target;

  /// Whether the file's bytes go into the target as they are.
  [[nodiscard]] bool is_verbatim() const {
    return piece.file && !piece.big_endian && target.is_cpu() && target.scalar_type() == dtype &&
           target.is_contiguous() && is_dense(piece.sizes, piece.strides);
  }

  [[nodiscard]] std::int64_t span() const {
    return extent(piece.sizes, piece.strides) * dtype_byte_size(dtype);
  }

  /// A copy to an accelerator is only enqueued, on `stream`.
  void run(const std::string& name, Cache cache, Staging& staging,
           const std::optional<c10::Stream>& stream) const {
    if (is_verbatim()) {
      check_invariant(span() == static_cast<std::int64_t>(target.nbytes()),
                      "a read fills its target");
      auto* data = static_cast<std::byte*>(target.data_ptr());
      return read_bytes(*piece.file, piece.offset, {data, target.nbytes()}, cache);
    }
    const at::Tensor values = piece.file ? stage(cache, staging) : piece.view_of_memory();
    if (!stream && values.is_cpu()) return copy_on_this_thread(target, values, name);
    const c10::OptionalStreamGuard guard(stream);
    check_cast(values, target.scalar_type(), name);
    if (!stream) {
      target.copy_(values);
    } else if (!piece.file && values.scalar_type() == target.scalar_type()) {
      target.copy_(values, /*non_blocking=*/true);
    } else {
      upload(values, staging.ledger());
      if (piece.file) staging.release_after(*stream);
    }
  }

 private:
  [[nodiscard]] at::Tensor stage(Cache cache, Staging& staging) const {
    const std::int64_t element = dtype_byte_size(dtype);
    const bool direct = span() >= kDirectReadBytes && piece.offset % element == 0;
    const c10::Storage buffer =
        staging.acquire(span(), direct ? piece.offset % kPage : 0, /*pinned=*/!target.is_cpu());
    const std::span<std::byte> bytes = bytes_of(buffer);
    read_bytes(*piece.file, piece.offset, bytes, cache);
    const std::int64_t word = c10::isComplexType(dtype) ? element / 2 : element;
    for (auto at = bytes.begin(); piece.big_endian && at != bytes.end(); at += word)
      std::reverse(at, at + word);
    return view_of(buffer, dtype, piece.sizes, piece.strides);
  }

  /// Sends the stored bytes, and casts or rearranges them on the device.
  void upload(const at::Tensor& values, Ledger& ledger) const {
    if (values.scalar_type() == target.scalar_type() && values.is_contiguous() &&
        target.is_contiguous()) {
      target.copy_(values, /*non_blocking=*/true);
      return;
    }
    const Lease lease = ledger.lease(target.device(), span());
    const at::Tensor raw = values.as_strided({extent(piece.sizes, piece.strides)}, {1})
                               .to(target.device(), dtype, /*non_blocking=*/true);
    target.copy_(raw.as_strided(piece.sizes, piece.strides));
  }
};

/// Appends `chunk`, cut along the file's own order until each part spans at most `limit` bytes.
inline void cut_chunk(const Chunk& chunk, std::int64_t limit, std::vector<Chunk>& chunks) {
  if (chunk.span() <= limit || chunk.target.numel() == 1) return chunks.push_back(chunk);
  const Piece& piece = chunk.piece;
  const std::int64_t element = dtype_byte_size(chunk.dtype);
  const auto [dim, step] = cut_to_fit(piece.sizes, piece.strides, limit / element);
  const std::int64_t stride = piece.strides[dim] * element;
  // Ending the first part on a page makes every later cut one that a direct read can start at.
  std::int64_t length = step;
  if (chunk.span() == piece.sizes[dim] * stride && kPage % stride == 0 &&
      step * stride % kPage == 0) {
    length -= piece.offset % kPage / stride;
  }
  for (std::int64_t start = 0; start < piece.sizes[dim]; start += std::exchange(length, step)) {
    length = std::min(length, piece.sizes[dim] - start);
    Chunk part{piece, chunk.dtype, chunk.target.narrow(dim, start, length)};
    part.piece.narrow(dim, start, length, chunk.dtype);
    cut_chunk(part, limit, chunks);
  }
}

/// A tensor to read, and where to: a tensor of the same shape, with any dtype, strides and device.
struct Transfer {
  LazyTensor source;
  at::Tensor target;

  [[nodiscard]] bool starts_on_accelerator() const {
    return std::any_of(source.pieces().begin(), source.pieces().end(),
                       [](const Piece& piece) { return !piece.file && !piece.memory.is_cpu(); });
  }
};

/// Appends the chunks that carry out a transfer.
inline void add_chunks(const Transfer& transfer, std::int64_t staging_bytes,
                       std::vector<Chunk>& chunks) {
  const auto& [source, target] = transfer;
  check_invariant(source.sizes() == target.sizes(), "a tensor is read into one of its shape");
  for (const Piece& piece : source.pieces()) {
    std::int64_t offset = target.storage_offset();
    for (std::int64_t d = 0; d < target.dim(); ++d)
      offset += piece.start_index[d] * target.stride(d);
    Chunk chunk{piece, source.scalar_type(), {}};
    Shape strides(target.strides().begin(), target.strides().end());
    if (is_dense(piece.sizes, piece.strides) && is_dense(piece.sizes, strides)) {
      chunk.piece.sizes = {c10::multiply_integers(piece.sizes)};
      chunk.piece.strides = strides = {1};
      chunk.piece.start_index = {0};
    }
    chunk.target =
        view_of(target.storage(), target.scalar_type(), chunk.piece.sizes, strides, offset);
    // One copy moves memory to or from an accelerator faster than many do.
    if (!piece.file && chunk.dtype == target.scalar_type() &&
        (!target.is_cpu() || !piece.memory.is_cpu())) {
      chunks.push_back(std::move(chunk));
    } else {
      cut_chunk(chunk, chunk.is_verbatim() ? kChunkBytes : Staging::payload(staging_bytes), chunks);
    }
  }
}

/// Carries out a transfer on this thread and its current stream.
inline void transfer_now(const Transfer& transfer, const std::string& name) {
  constexpr std::int64_t kStagingBytes = 256 * kKiB;
  std::vector<Chunk> chunks;
  add_chunks(transfer, kStagingBytes, chunks);
  std::int64_t largest = 0;
  for (const Chunk& chunk : chunks) largest = std::max(largest, chunk.span());
  Staging staging(std::make_shared<Ledger>(), std::min(largest, kStagingBytes));
  for (const Chunk& chunk : chunks) chunk.run(name, Cache::kBypass, staging, {});
}

}  // namespace bigtorch::detail
