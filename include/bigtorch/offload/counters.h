#pragma once

#include <atomic>
#include <cstdint>
#include <map>

#include "bigtorch/placement.h"

namespace bigtorch {

/// What streaming has cost since the dispatch.
struct Counters {
  /// Fetched from the disk, the page cache or host RAM.
  std::int64_t bytes_read = 0;
  /// Of those, fetched on a wrong guess and never used.
  std::int64_t bytes_wasted = 0;
  /// Time that ops waited for weights, summed over threads.
  double stall_seconds = 0;
  /// Weights that were there or on their way when an op asked, and those that were not.
  std::int64_t prefetch_hits = 0;
  std::int64_t prefetch_misses = 0;
  /// The most that the library has held on each device.
  std::map<Placement, std::int64_t> peak_bytes{};
};

namespace detail {

/// Shared by a runtime and its reports, and outlives either.
struct LiveCounters {
  std::atomic<std::int64_t> bytes_read{0};
  std::atomic<std::int64_t> bytes_wasted{0};
  std::atomic<std::int64_t> stall_ns{0};
  std::atomic<std::int64_t> hits{0};
  std::atomic<std::int64_t> misses{0};
  std::atomic<std::int64_t> peak_window{0};
  /// Set before the runtime starts.
  std::map<Placement, std::int64_t> bytes_beside_window;
  Placement main;

  [[nodiscard]] Counters snapshot() const {
    Counters now{bytes_read, bytes_wasted, static_cast<double>(stall_ns) / 1e9,
                 hits,       misses,       bytes_beside_window};
    now.peak_bytes[main] += peak_window;
    return now;
  }
};

}  // namespace detail
}  // namespace bigtorch
