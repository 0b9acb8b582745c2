#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "bigtorch/placement.h"

namespace bigtorch {
namespace detail {
struct ModelTally;
}

/// What streaming has cost since the dispatch, or since the last reset.
struct Counters {
  /// The bytes fetched from the disk, the page cache or host RAM.
  std::int64_t bytes_read = 0;
  /// The part of `bytes_read` that was fetched on a wrong guess and never used.
  std::int64_t bytes_wasted = 0;
  /// Time that ops waited for weights, summed over threads.
  double stall_seconds = 0;
  /// Uses of a streamed weight whose read had begun before the op asked for it.
  std::int64_t prefetch_hits = 0;
  /// Uses of a streamed weight whose read began only when the op asked for it.
  std::int64_t prefetch_misses = 0;
  /// The most that the library has held at once on each device, counted as it is allocated. For a
  /// model in a MemoryPool, these are the pool's.
  std::map<Placement, std::int64_t> peak_bytes{};
  /// Uses of an offloaded weight that needed no read, because it was resident.
  std::int64_t resident_hits = 0;
  /// The bytes of offloaded weights that are now resident on the device that computes with them.
  std::int64_t resident_bytes = 0;
};

/// The counters of one model. Any thread may use it, even after the model is gone.
class BIGTORCH_API LiveCounters {
 public:
  LiveCounters() = default;
  /// For the library's own use.
  explicit LiveCounters(std::shared_ptr<detail::ModelTally> tally) : tally_(std::move(tally)) {}

  /// The figures as they stand now, for the model or for the module or weight of that full name.
  [[nodiscard]] Counters operator()(std::string_view module = {}) const;

  /// Starts all counts again from zero.
  void reset() const;

  /// A table for people, which says where the time and the bytes went.
  [[nodiscard]] std::string summary() const;

 private:
  std::shared_ptr<detail::ModelTally> tally_;
};

}  // namespace bigtorch
