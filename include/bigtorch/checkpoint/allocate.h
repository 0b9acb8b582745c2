#pragma once

// Memory for weights, at the addresses that let them be read directly.

#include <ATen/ops/empty.h>

#include <memory>

#include "bigtorch/checkpoint/lazy_tensor.h"
#include "bigtorch/detail/system.h"
#include "bigtorch/detail/torch_internals.h"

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

/// Note [Phase]
/// A direct read needs the address and the file offset to agree modulo a page. BLAS results can
/// depend on the address modulo 64, so a weight takes this phase wherever it lives: resident, alone
/// or in a run, or streamed.
[[nodiscard]] inline bool keeps_phase(const LazyTensor& source, at::ScalarType dtype) {
  return source.nbytes() >= kPhasedBytes && is_usable_as_stored(source, dtype);
}

[[nodiscard]] inline std::int64_t phase_of(const LazyTensor& source, at::ScalarType dtype) {
  return keeps_phase(source, dtype) ? source.verbatim()->offset % kPage : 0;
}

/// An unfilled CPU tensor for `source`.
[[nodiscard]] inline at::Tensor allocate_for(const LazyTensor& source, at::ScalarType dtype,
                                             bool pinned = false) {
  const Unintercepted plain;
  const std::int64_t bytes = byte_size(source.sizes(), dtype);
  const std::int64_t phase = phase_of(source, dtype);
  if (bytes >= kDirectReadBytes) {
    const auto memory = std::make_shared<HostMemory>(phase + bytes);
    if (pinned) memory->pin();
    return tensor_at(memory->data() + phase, source.sizes(), dtype, c10::kCPU,
                     std::make_shared<Owned>(memory));
  }
  const std::int64_t shift = phase % alignment(/*on_accelerator=*/false);
  if (shift == 0) return at::empty(source.sizes(), dtype);
  const auto memory = std::make_shared<at::Tensor>(at::empty({shift + bytes}, at::kByte));
  return tensor_at(static_cast<std::byte*>(memory->data_ptr()) + shift, source.sizes(), dtype,
                   c10::kCPU, std::make_shared<Owned>(memory));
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
