#pragma once

// What an init guard knows of a storage that was made under it.

#include <cstring>
#include <memory>
#include <unordered_map>

#include "bigtorch/detail/init/deferred.h"

namespace bigtorch::detail {

[[nodiscard]] inline const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

struct NewStorage {
  /// The weak pointer keeps the storage's address from being used again.
  WeakStorage storage;
  /// Whether its values are random, or computed from random ones.
  bool is_random = false;
  /// The random fill of a small parameter, which runs only if an op reads the values. The storage
  /// keeps its memory meanwhile, so pointers into it stay valid.
  std::shared_ptr<DeferredOp> postponed_fill{};

  /// The fill is dropped if the constructor has taken the data pointer, since it would overwrite
  /// what was written through that.
  void run_postponed_fill() {
    const std::shared_ptr<DeferredOp> fill = std::move(postponed_fill);
    if (fill && is_pointer_unused(c10::Storage(storage.lock()))) DeferredOp::run_with_inputs(fill);
  }
};

using NewStorages = std::unordered_map<const c10::StorageImpl*, NewStorage>;

/// This is written at the start of what `empty` allocates, to see whether anything ever fills it.
inline constexpr std::uint32_t kUnfilledStamp = 0x7FD5A3C1;

[[nodiscard]] inline bool can_stamp(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.storage().nbytes() >= sizeof kUnfilledStamp &&
         backing_of(tensor) == nullptr;
}

inline void note_unfilled(const at::Tensor& tensor) {
  if (auto* deferred = backing_as<Deferred>(tensor)) deferred->is_unfilled = true;
  if (can_stamp(tensor))
    std::memcpy(tensor.storage().mutable_data(), &kUnfilledStamp, sizeof kUnfilledStamp);
}

[[nodiscard]] inline bool is_unfilled(const at::Tensor& tensor) {
  if (const auto* deferred = backing_as<Deferred>(tensor)) return deferred->is_unfilled;
  return can_stamp(tensor) &&
         std::memcmp(tensor.storage().data(), &kUnfilledStamp, sizeof kUnfilledStamp) == 0;
}

}  // namespace bigtorch::detail
