#pragma once

// Note [Alignment]
// Python's safetensors aligns tensors to 8 bytes, and torch to 64. Off that boundary matrix kernels
// are slower, and BLAS rounds differently, so a weight is aligned as torch would align it. A direct
// read then has to move the bytes, unless the address has the file's *phase*: the tensor's offset
// modulo a page. A streamed weight would pay for that move on every pass, so one that is decoded,
// or of 16-bit floats, takes any phase. The kernels for those give the same bits at any address.

#include "bigtorch/checkpoint/lazy_tensor.h"
#include "bigtorch/detail/core/storage.h"

namespace bigtorch::detail {

/// Whether the file's bytes are the tensor, once they lie at an address with their phase.
[[nodiscard]] inline bool is_usable_as_stored(const LazyTensor& source, at::ScalarType dtype) {
  const Piece* piece = source.verbatim();
  return piece != nullptr && source.scalar_type() == dtype &&
         piece->offset % dtype_byte_size(dtype) == 0;
}

/// The file's phase, if a direct read could use it and it is a multiple of `unit`; else 0.
[[nodiscard]] inline std::int64_t phase_of(const LazyTensor& source, at::ScalarType dtype,
                                           std::int64_t unit = alignment(false)) {
  if (source.nbytes() < kDirectReadBytes || !is_usable_as_stored(source, dtype)) return 0;
  const std::int64_t phase = source.verbatim()->offset % kPage;
  return phase % unit == 0 ? phase : 0;
}

/// An unfilled CPU tensor for `source`, at an address that a direct read can fill.
[[nodiscard]] inline at::Tensor allocate_for(const LazyTensor& source, at::ScalarType dtype,
                                             bool pinned = false) {
  const Unintercepted plain;
  const std::int64_t bytes = byte_size(source.sizes(), dtype);
  if (bytes < kDirectReadBytes) return at::empty(source.sizes(), dtype);
  const std::int64_t phase = phase_of(source, dtype);
  return view_of(sub_storage(allocate_pages(phase + bytes, pinned), phase, bytes), dtype,
                 source.sizes());
}

}  // namespace bigtorch::detail
