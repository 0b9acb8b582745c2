#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>

#include "bigtorch/error.h"

namespace bigtorch::detail {

/// A lock that many ops share, and that one thread takes alone to divide a pool's memory anew.
/// Unlike std::shared_mutex, a thread may share it again while it has it, and a steady flow of ops
/// cannot keep the other thread out.
class OpGate {
 public:
  void lock_shared() {
    const bool is_inside = is_shared_by_this_thread();
    shared_by_this_thread().push_back(this);
    if (is_inside) return;
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !closed_; });
    ++inside_;
  }

  void unlock_shared() {
    auto& gates = shared_by_this_thread();
    gates.erase(std::find(gates.begin(), gates.end(), this));
    if (is_shared_by_this_thread()) return;
    const std::lock_guard lock(mutex_);
    if (--inside_ == 0 && closed_) changed_.notify_all();
  }

  /// Only one thread at a time may call this.
  void lock() {
    if (is_shared_by_this_thread())
      fail("a MemoryPool cannot be changed from within an op on one of its weights");
    std::unique_lock lock(mutex_);
    closed_ = true;
    changed_.wait(lock, [&] { return inside_ == 0; });
  }

  void unlock() {
    const std::lock_guard lock(mutex_);
    closed_ = false;
    changed_.notify_all();
  }

 private:
  static c10::SmallVector<const OpGate*, 8>& shared_by_this_thread() {
    thread_local c10::SmallVector<const OpGate*, 8> gates;
    return gates;
  }

  [[nodiscard]] bool is_shared_by_this_thread() const {
    return std::ranges::count(shared_by_this_thread(), this) > 0;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  int inside_ = 0;
  bool closed_ = false;
};

}  // namespace bigtorch::detail
