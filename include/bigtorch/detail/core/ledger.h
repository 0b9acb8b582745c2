#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "bigtorch/plan/budget.h"

namespace bigtorch::detail {

/// Counts the bytes in use on each device, and refuses to pass a budget. Any thread may call it.
class Ledger : public std::enable_shared_from_this<Ledger> {
 public:
  /// Bytes that count as used for as long as this lives.
  class Lease {
   public:
    Lease() = default;
    Lease(Lease&&) noexcept = default;
    Lease& operator=(Lease&& other) noexcept {
      std::swap(ledger_, other.ledger_);
      std::swap(device_, other.device_);
      std::swap(bytes_, other.bytes_);
      return *this;
    }
    ~Lease() {
      if (!ledger_) return;
      const std::lock_guard lock(ledger_->mutex_);
      ledger_->used_[device_] -= bytes_;
    }

   private:
    friend class Ledger;
    std::shared_ptr<Ledger> ledger_;
    Placement device_;
    std::int64_t bytes_ = 0;
  };

  /// A device that is not listed has no limit.
  explicit Ledger(MaxMemory budgets = {}) : budgets_(std::move(budgets)) {}

  /// Call this before allocating. Throws BudgetError.
  [[nodiscard]] Lease lease(Placement device, std::int64_t bytes) {
    const std::lock_guard lock(mutex_);
    std::int64_t& used = used_[device];
    std::int64_t& peak = peaks_[device];
    if (const ByteSize* budget = budgets_.find(device); budget && used + bytes > *budget) {
      fail<BudgetError>("the budget for device ", device, " is ", grouped(*budget),
                        " bytes, but this model needs at least ", grouped(used + bytes), " there");
    }
    peak = std::max(peak, used += bytes);
    Lease lease;
    lease.ledger_ = shared_from_this();
    lease.device_ = device;
    lease.bytes_ = bytes;
    return lease;
  }

  void set_budgets(MaxMemory budgets) {
    const std::lock_guard lock(mutex_);
    budgets_ = std::move(budgets);
  }

  void raise_budget(Placement device, std::int64_t bytes) {
    const std::lock_guard lock(mutex_);
    if (const ByteSize* budget = budgets_.find(device)) budgets_.set(device, *budget + bytes);
  }

  /// The most that has been leased at once on each device.
  [[nodiscard]] std::map<Placement, std::int64_t> peaks() const {
    const std::lock_guard lock(mutex_);
    return peaks_;
  }

  void reset_peaks() {
    const std::lock_guard lock(mutex_);
    peaks_ = used_;
  }

 private:
  mutable std::mutex mutex_;
  MaxMemory budgets_;
  std::map<Placement, std::int64_t> used_;
  std::map<Placement, std::int64_t> peaks_;
};

using Lease = Ledger::Lease;

}  // namespace bigtorch::detail
