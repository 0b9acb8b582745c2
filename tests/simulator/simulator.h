#pragma once

// Two simulated accelerators, on the PrivateUse1 back end. Each stream really runs late on its own
// thread, and memory is poisoned when fresh and when freed, so a missing wait gives a wrong result.

#include <c10/util/ScopeExit.h>

#include <atomic>
#include <cstdint>

namespace simulator {

inline constexpr int kDevices = 2;

struct Settings {
  std::atomic<std::int64_t> capacity = std::int64_t{1} << 30;
  std::atomic<double> copy_bytes_per_second = 2e9;
  std::atomic<int> kernel_microseconds = 20;
  std::atomic<bool> can_pin = true;
  /// Whether streams say that they are being captured in a graph.
  std::atomic<bool> capturing = false;
  /// A device that cannot be opened, as if another process had it in exclusive mode.
  std::atomic<int> busy_device = -1;
};

/// Bytes held now, and the most since the peak was last set.
struct Usage {
  std::atomic<std::int64_t> now = 0;
  std::atomic<std::int64_t> peak = 0;

  void add(std::int64_t bytes) {
    const std::int64_t total = now += bytes;
    if (total > peak) peak = total;
  }
};

struct Totals {
  Usage device[kDevices];                     // NOLINT(modernize-avoid-c-arrays)
  std::atomic<bool> has_context[kDevices]{};  // NOLINT(modernize-avoid-c-arrays)
  Usage pinned;
  std::atomic<std::int64_t> allocations = 0;
  std::atomic<std::int64_t> pinned_upload_bytes = 0;
  std::atomic<std::int64_t> pageable_upload_bytes = 0;
};

inline Settings settings;
inline Totals totals;
/// How often this thread has waited for a stream or an event.
inline thread_local std::int64_t host_waits = 0;

/// Changes a setting for a scope.
template <class T>
[[nodiscard]] auto setting(std::atomic<T>& which, T value) {
  return c10::make_scope_exit([&which, before = which.exchange(value)] { which = before; });
}

/// Call once, before any other use of LibTorch. It has no device-wide sync: asking for one throws.
void install();

}  // namespace simulator
