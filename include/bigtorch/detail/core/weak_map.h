#pragma once

// Attaches a record to a tensor or a storage without keeping it alive.

#include <mutex>
#include <unordered_map>

#include "bigtorch/detail/core/torch_internals.h"

namespace bigtorch::detail {

/// `Weak` is WeakTensor or WeakStorage. Any thread may use the map.
template <class Weak, class Record>
class WeakMap {
 public:
  /// Returns a copy of the key's record, or a default one.
  [[nodiscard]] Record get(const void* key) {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(key);
    return found == entries_.end() ? Record() : found->second.second;
  }

  /// Calls `change` with the key's record, which is created if need be.
  template <class Change>
  void update(const Weak& key, const Change& change) {
    const std::lock_guard lock(mutex_);
    if (entries_.size() >= sweep_at_) {
      std::erase_if(entries_, [](const auto& entry) { return entry.second.first.expired(); });
      sweep_at_ = 2 * entries_.size() + 64;
    }
    change(entries_.try_emplace(key._unsafe_get_target(), key, Record()).first->second.second);
  }

 private:
  std::mutex mutex_;
  /// The weak pointer keeps its address from being used again.
  std::unordered_map<const void*, std::pair<Weak, Record>> entries_;
  std::size_t sweep_at_ = 0;
};

}  // namespace bigtorch::detail
