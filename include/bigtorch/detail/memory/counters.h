#pragma once

#include <atomic>
#include <memory>

#include "bigtorch/detail/core/ledger.h"
#include "bigtorch/offload/counters.h"

namespace bigtorch::detail {

/// The source of Counters. A pool and its reports share it, and it outlives either.
struct LiveCounters {
  std::atomic<std::int64_t> bytes_read{0};
  std::atomic<std::int64_t> bytes_wasted{0};
  std::atomic<std::int64_t> stall_ns{0};
  std::atomic<std::int64_t> hits{0};
  std::atomic<std::int64_t> misses{0};
  std::shared_ptr<Ledger> ledger;

  [[nodiscard]] Counters snapshot() const {
    return {bytes_read, bytes_wasted, static_cast<double>(stall_ns) / 1e9,
            hits,       misses,       ledger->peaks()};
  }
};

}  // namespace bigtorch::detail
