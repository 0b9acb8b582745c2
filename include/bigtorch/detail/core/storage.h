#pragma once

// Memory as c10::Storage, which knows its size. Every buffer is allocated here and divided by
// sub_storage or view_of, and those two check their bounds.

#include <ATen/ops/empty.h>

#include <memory>

#include "bigtorch/detail/core/invariant.h"
#include "bigtorch/detail/core/system.h"
#include "bigtorch/detail/core/torch_internals.h"

namespace bigtorch::detail {

/// Stands behind a storage whose memory belongs to something else, such as a file's mapping.
struct Owned : Backing {
  explicit Owned(std::shared_ptr<void> owner) : owner(std::move(owner)) {}
  std::shared_ptr<void> owner;
};

/// Stands behind a storage that lies within another, and keeps that one alive.
struct SubStorage : Backing {
  c10::Storage whole;
};

/// Stands behind a parameter that has data of its own. Its storage is all of `whole`.
struct Resident : SubStorage {
  /// In a shared pool, this keeps the parameter's bytes counted.
  std::shared_ptr<void> member;
};

[[nodiscard]] inline std::int64_t size_of(const c10::Storage& storage) {
  return static_cast<std::int64_t>(storage.nbytes());
}

[[nodiscard]] inline std::span<std::byte> bytes_of(const c10::Storage& storage) {
  return {static_cast<std::byte*>(storage.mutable_data()), storage.nbytes()};
}

[[nodiscard]] inline c10::Storage sub_storage(
    const c10::Storage& whole, std::int64_t offset, std::int64_t bytes,
    std::shared_ptr<SubStorage> backing = std::make_shared<SubStorage>()) {
  check_invariant(offset >= 0 && bytes >= 0 && offset + bytes <= size_of(whole),
                  "a part of a buffer lies within it");
  backing->whole = whole;
  return make_storage(bytes_of(whole).data() + offset, bytes, whole.device(), std::move(backing));
}

/// Pages of their own, which go back to the system when they are freed. Throws BudgetError.
[[nodiscard]] inline c10::Storage allocate_pages(std::int64_t bytes, bool pinned = false) {
  const auto memory = std::make_shared<HostMemory>(bytes);
  if (pinned) memory->pin();
  return make_storage(memory->data(), bytes, c10::kCPU, std::make_shared<Owned>(memory));
}

/// Pages on the CPU, and memory from torch's allocator on an accelerator. Throws BudgetError.
[[nodiscard]] inline c10::Storage allocate(c10::Device device, std::int64_t bytes) {
  if (device.is_cpu()) return allocate_pages(bytes);
  try {
    const Unintercepted plain;
    return at::empty({bytes}, at::TensorOptions(at::kByte).device(device)).storage();
  } catch (const c10::OutOfMemoryError&) {
    fail<BudgetError>(device, " is out of memory: it could not give another ", grouped(bytes),
                      " bytes. Lower max_memory for device ", static_cast<int>(device.index()));
  }
}

/// New pages are slow to get, but memory from malloc may not go back to the system when it is
/// freed. So only small blocks come from malloc, and those are never pinned.
[[nodiscard]] inline c10::Storage allocate_ram(std::int64_t bytes, bool pinned = false) {
  if (bytes >= 64 * kKiB) return allocate_pages(bytes, pinned);
  const Unintercepted plain;
  return at::empty({bytes}, at::kByte).storage();
}

}  // namespace bigtorch::detail
