#pragma once

// The unit of reading: a bounded part of a tensor and where it goes.

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "bigtorch/checkpoint/lazy_tensor.h"
#include "bigtorch/detail/core/accelerator.h"
#include "bigtorch/detail/core/cast.h"
#include "bigtorch/detail/core/system.h"
#include "bigtorch/detail/core/torch_internals.h"

namespace bigtorch::detail {

/// One thread's buffer for bytes that cannot be read straight into place.
class Staging {
 public:
  explicit Staging(std::int64_t capacity) : capacity_(capacity) {}
  ~Staging() {
    if (copied_) clean_up([&] { await_copy(); });
  }
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  /// Waits until the last copy out of the buffer has ended.
  [[nodiscard]] std::byte* acquire(bool for_accelerator) {
    await_copy();
    if (!memory_) memory_.emplace(capacity_);
    if (for_accelerator && !std::exchange(pinned_, true)) memory_->pin();
    return memory_->data();
  }

  /// Marks the buffer busy until the stream has run what it now holds.
  void release_after(const c10::Stream& stream) {
    copied_.emplace(stream.device_type());
    copied_->record(stream);
  }

  /// The most that a chunk may span, leaving room to align a direct read.
  [[nodiscard]] static std::int64_t payload(std::int64_t capacity) {
    return capacity > kDirectReadBytes ? capacity - kPage : capacity;
  }

 private:
  void await_copy() {
    if (copied_) copied_->synchronize();
    copied_.reset();
  }

  std::int64_t capacity_;
  std::optional<HostMemory> memory_;
  std::optional<c10::Event> copied_;
  bool pinned_ = false;
};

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
      upload(values);
      if (piece.file) staging.release_after(*stream);
    }
  }

 private:
  [[nodiscard]] at::Tensor stage(Cache cache, Staging& staging) const {
    const std::int64_t element = dtype_byte_size(dtype);
    const bool direct = span() >= kDirectReadBytes && piece.offset % element == 0;
    std::byte* data = staging.acquire(!target.is_cpu()) + (direct ? piece.offset % kPage : 0);
    read_bytes(*piece.file, piece.offset, {data, static_cast<std::size_t>(span())}, cache);
    const std::int64_t word = c10::isComplexType(dtype) ? element / 2 : element;
    for (std::int64_t at = 0; piece.big_endian && at < span(); at += word) {
      std::reverse(data + at, data + at + word);
    }
    return view_of(make_storage(data, span(), c10::kCPU, nullptr), dtype, piece.sizes,
                   piece.strides);
  }

  /// Sends the stored bytes, and casts or rearranges them on the device.
  void upload(const at::Tensor& values) const {
    if (values.scalar_type() == target.scalar_type() && values.is_contiguous() &&
        target.is_contiguous()) {
      target.copy_(values, /*non_blocking=*/true);
      return;
    }
    const at::Tensor raw = values.as_strided({extent(piece.sizes, piece.strides)}, {1})
                               .to(target.device(), dtype, /*non_blocking=*/true);
    target.copy_(raw.as_strided(piece.sizes, piece.strides));
  }
};

/// Appends `chunk`, cut along the file's own order until each part spans at most `limit` bytes.
inline void cut_chunk(const Chunk& chunk, std::int64_t limit, std::vector<Chunk>& chunks) {
  if (chunk.span() <= limit || chunk.target.numel() == 1) return chunks.push_back(chunk);
  const Piece& piece = chunk.piece;
  const auto reach = [&](std::size_t d) { return piece.sizes[d] > 1 ? piece.strides[d] : -1; };
  std::size_t dim = 0;
  for (std::size_t d = 1; d < piece.sizes.size(); ++d) dim = reach(d) > reach(dim) ? d : dim;
  const std::int64_t stride = piece.strides[dim] * dtype_byte_size(chunk.dtype);
  const std::int64_t slice = chunk.span() - (piece.sizes[dim] - 1) * stride;
  const std::int64_t step = slice > limit ? 1 : (limit - slice) / stride + 1;
  // Ending the first part on a page makes every later cut one that a direct read can start at.
  std::int64_t length = step;
  if (slice == stride && kPage % stride == 0 && step * stride % kPage == 0) {
    length -= piece.offset % kPage / stride;
  }
  for (std::int64_t start = 0; start < piece.sizes[dim]; start += std::exchange(length, step)) {
    length = std::min(length, piece.sizes[dim] - start);
    Chunk part{piece, chunk.dtype,
               chunk.target.narrow(static_cast<std::int64_t>(dim), start, length)};
    part.piece.narrow(dim, start, length, chunk.dtype);
    cut_chunk(part, limit, chunks);
  }
}

/// The chunks that fill `target`, which has the shape of `source` and any dtype and device.
[[nodiscard]] inline std::vector<Chunk> chunks_of(const LazyTensor& source,
                                                  const at::Tensor& target,
                                                  std::int64_t staging_bytes) {
  std::vector<Chunk> chunks;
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
    if (!piece.file && chunk.dtype == target.scalar_type() && !target.is_cpu()) {
      chunks.push_back(std::move(chunk));
    } else {
      cut_chunk(chunk, chunk.is_verbatim() ? kChunkBytes : Staging::payload(staging_bytes), chunks);
    }
  }
  return chunks;
}

}  // namespace bigtorch::detail
