#pragma once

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
  /// The most that the library has held at once on each device, counted as it is allocated.
  std::map<Placement, std::int64_t> peak_bytes{};
};

}  // namespace bigtorch
