#pragma once

// The live source of Counters.

#include <ATen/record_function.h>

#include <array>
#include <atomic>
#include <chrono>
#include <deque>
#include <memory>
#include <string>

#include "bigtorch/detail/core/ledger.h"
#include "bigtorch/detail/core/names.h"
#include "bigtorch/offload/counters.h"

namespace bigtorch::detail {

using Clock = std::chrono::steady_clock;

/// The counts for one streamed weight.
struct Tally {
  explicit Tally(std::string name) : name(std::move(name)) {}

  const std::string name;
  std::atomic<std::int64_t> bytes_read{0};
  std::atomic<std::int64_t> bytes_wasted{0};
  std::atomic<std::int64_t> stall_ns{0};
  std::atomic<std::int64_t> hits{0};
  std::atomic<std::int64_t> misses{0};
  std::atomic<std::int64_t> resident_hits{0};
  /// This is a state and not a count, so a reset leaves it.
  std::atomic<std::int64_t> resident_bytes{0};

  /// Runs `wait`, which returns whether it had to wait, and counts the time as a stall.
  template <class Wait>
  void stall(const Wait& wait) {
    RECORD_FUNCTION("bigtorch::wait_for_weights", c10::ArrayRef<const c10::IValue>{});
    const auto start = Clock::now();
    if (wait()) stall_ns += std::chrono::nanoseconds(Clock::now() - start).count();
  }

  void add_to(Counters& sum) const {
    sum.bytes_read += bytes_read;
    sum.bytes_wasted += bytes_wasted;
    sum.stall_seconds += static_cast<double>(stall_ns) / 1e9;
    sum.prefetch_hits += hits;
    sum.prefetch_misses += misses;
    sum.resident_hits += resident_hits;
    sum.resident_bytes += resident_bytes;
  }

  void reset() {
    for (auto* count : {&bytes_read, &bytes_wasted, &stall_ns, &hits, &misses, &resident_hits})
      *count = 0;
  }
};

/// A model and its reports share this, and it outlives either.
struct ModelTally {
  /// What a summary calls the model.
  std::string name;
  std::deque<Tally> weights;
  std::shared_ptr<Ledger> ledger;
  bool shares_ledger = false;
  std::atomic<Clock::time_point> since = Clock::now();

  void add_to(Counters& sum, std::string_view module = {}) const {
    for (const Tally& weight : weights) {
      if (is_within(weight.name, module)) weight.add_to(sum);
    }
  }

  void reset() {
    for (Tally& weight : weights) weight.reset();
    if (!shares_ledger) ledger->reset_peaks();
    since = Clock::now();
  }
};

}  // namespace bigtorch::detail
