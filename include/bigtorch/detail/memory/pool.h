#pragma once

#include <ATen/record_function.h>

#include <chrono>
#include <memory>
#include <optional>
#include <vector>

#include "bigtorch/detail/memory/scratch.h"
#include "bigtorch/detail/memory/window.h"
#include "bigtorch/detail/plan/residency.h"

namespace bigtorch::detail {

/// All the memory and threads of one load. Whatever the load or its model allocates is first leased
/// from the pool's ledger, which enforces the budgets. Offloaded weights keep the pool alive.
class Pool {
 public:
  /// Opens the window at once, before resident weights can take the last huge pages. Direct reads
  /// into small pages are slower.
  explicit Pool(const Residency& plan)
      : working_bytes_(plan.working_bytes),
        counters_(make_counters(plan.budgets)),
        scratch_(counters_->ledger, plan.scratch_room),
        readers_(counters_->ledger, plan.staging) {
    if (!plan.streamed.empty())
      window_.emplace(plan.main.device(), plan.window, readers_, *counters_);
  }

  [[nodiscard]] const std::shared_ptr<LiveCounters>& counters() const { return counters_; }
  [[nodiscard]] Readers& readers() { return readers_; }
  [[nodiscard]] Scratch& scratch() { return scratch_; }
  /// Only a pool with streamed weights has one.
  [[nodiscard]] Window& window() { return window_.value(); }

  /// The leases of resident weights, which last as long as the pool.
  [[nodiscard]] std::vector<Lease>& resident() { return resident_; }

  /// The most that it holds beside resident weights, unless scratch memory has spare room.
  [[nodiscard]] const DeviceBytes& working_bytes() const { return working_bytes_; }

  /// Waits for a read that an op needs, and counts the time.
  void await(const Readers::Ticket& job) {
    RECORD_FUNCTION("bigtorch::wait_for_weights", c10::ArrayRef<const c10::IValue>{});
    const auto start = std::chrono::steady_clock::now();
    if (!readers_.wait(job)) return;
    counters_->stall_ns +=
        std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  }

 private:
  static std::shared_ptr<LiveCounters> make_counters(const MaxMemory& budgets) {
    auto counters = std::make_shared<LiveCounters>();
    counters->ledger = std::make_shared<Ledger>(budgets);
    return counters;
  }

  const DeviceBytes working_bytes_;
  const std::shared_ptr<LiveCounters> counters_;
  std::vector<Lease> resident_;
  Scratch scratch_;
  std::optional<Window> window_;
  /// Last, so that its threads stop before the window goes.
  Readers readers_;
};

}  // namespace bigtorch::detail
