#pragma once

// Memory for weights, at the addresses that let them be read directly.

#include <ATen/ops/empty.h>

#include <memory>

#include "bigtorch/checkpoint/lazy_tensor.h"
#include "bigtorch/detail/core/system.h"
#include "bigtorch/detail/core/torch_internals.h"

namespace bigtorch::detail {

/// Keeps alive whatever owns a storage's memory.
struct Owned : Backing {
  explicit Owned(std::shared_ptr<void> owner) : owner(std::move(owner)) {}
  std::shared_ptr<void> owner;
};

[[nodiscard]] inline at::Tensor tensor_at(void* data, at::IntArrayRef sizes, at::ScalarType dtype,
                                          c10::Device device, std::shared_ptr<Backing> backing) {
  return view_of(make_storage(data, byte_size(sizes, dtype), device, std::move(backing)), dtype,
                 sizes);
}

/// Whether the file's bytes are the tensor, if they lie at an address that agrees with their
/// offset.
[[nodiscard]] inline bool is_usable_as_stored(const LazyTensor& source, at::ScalarType dtype) {
  const Piece* piece = source.verbatim();
  return piece != nullptr && source.scalar_type() == dtype &&
         piece->offset % dtype_byte_size(dtype) == 0;
}

// Note [Alignment]
// Python's safetensors aligns to 8 bytes, and torch to 64. Off that boundary matrix kernels are
// slower, and BLAS rounds differently, so a weight is aligned as torch would align it. A direct
// read then has to move the bytes, unless the address has the file's *phase*: its offset modulo a
// page. A streamed bf16 or fp16 weight would pay that on every pass, so it takes any phase.
// LibTorch's kernels for those two give the same bits at any address.

/// The file's phase, if a direct read could use it and it is a multiple of `unit`; else 0.
[[nodiscard]] inline std::int64_t phase_of(const LazyTensor& source, at::ScalarType dtype,
                                           std::int64_t unit = alignment(false)) {
  if (source.nbytes() < kDirectReadBytes || !is_usable_as_stored(source, dtype)) return 0;
  const std::int64_t phase = source.verbatim()->offset % kPage;
  return phase % unit == 0 ? phase : 0;
}

[[nodiscard]] inline std::int64_t streamed_phase_of(const LazyTensor& source,
                                                    at::ScalarType dtype) {
  const bool any_address = dtype == at::kBFloat16 || dtype == at::kHalf;
  return phase_of(source, dtype, any_address ? 1 : alignment(false));
}

/// An unfilled CPU tensor for `source`.
[[nodiscard]] inline at::Tensor allocate_for(const LazyTensor& source, at::ScalarType dtype,
                                             bool pinned = false) {
  const Unintercepted plain;
  const std::int64_t bytes = byte_size(source.sizes(), dtype);
  if (bytes < kDirectReadBytes) return at::empty(source.sizes(), dtype);
  const std::int64_t phase = phase_of(source, dtype);
  const auto memory = std::make_shared<HostMemory>(phase + bytes);
  if (pinned) memory->pin();
  return tensor_at(memory->data() + phase, source.sizes(), dtype, c10::kCPU,
                   std::make_shared<Owned>(memory));
}

/// Bytes on an accelerator, from torch's allocator. Throws BudgetError.
[[nodiscard]] inline at::Tensor allocate_on(c10::Device device, std::int64_t bytes) {
  try {
    return at::empty({bytes}, at::TensorOptions(at::kByte).device(device));
  } catch (const c10::OutOfMemoryError&) {
    fail<BudgetError>(device, " is out of memory: it could not give another ", grouped(bytes),
                      " bytes. Lower max_memory for device ", static_cast<int>(device.index()));
  }
}

}  // namespace bigtorch::detail
