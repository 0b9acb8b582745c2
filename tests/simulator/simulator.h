#pragma once

// Two simulated accelerators, on the PrivateUse1 back end. Each stream really runs late on its own
// thread, and memory is poisoned when fresh and when freed, so a missing wait gives a wrong result.

#include <atomic>
#include <cstdint>

namespace simulator {

inline constexpr int kDevices = 2;

struct Settings {
  std::atomic<std::int64_t> capacity = std::int64_t{1} << 30;
  std::atomic<double> copy_bytes_per_second = 2e9;
  std::atomic<int> kernel_microseconds = 20;
  std::atomic<bool> can_pin = true;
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
  Usage device[kDevices];  // NOLINT(modernize-avoid-c-arrays)
  Usage pinned;
  std::atomic<std::int64_t> allocations = 0;
  std::atomic<std::int64_t> pinned_upload_bytes = 0;
  std::atomic<std::int64_t> pageable_upload_bytes = 0;
};

inline Settings settings;
inline Totals totals;

/// Call once, before any other use of LibTorch. It has no device-wide sync: asking for one throws.
void install();

}  // namespace simulator
