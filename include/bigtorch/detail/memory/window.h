#pragma once

// Note [Waiting for room]
// An op reserves all its streamed weights at once, so two ops never each hold half of what they
// need. It may evict prefetched slots, and waits only for slots that running ops use, since those
// end by themselves. A slot that a tensor still points into after its op is never waited for: the
// reservation throws and names it. On an accelerator the host does not wait to reuse a slot; the
// side stream does, on an event recorded after the slot's last op.

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "bigtorch/detail/memory/predictor.h"
#include "bigtorch/detail/memory/slots.h"

namespace bigtorch::detail {

/// The memory through which streamed weights pass, on one device. It decides which op gets room and
/// what is read ahead. Any thread may call it.
class Window {
 public:
  using Reserved = c10::SmallVector<Slot*, 4>;

  Window(c10::Device device, std::int64_t capacity, Readers& readers, LiveCounters& counters)
      : counters_(counters), slots_(device, capacity, readers, counters) {}

  [[nodiscard]] const c10::Storage& memory() const { return slots_.memory(); }
  [[nodiscard]] std::int64_t capacity() const { return size_of(memory()); }

  /// Takes a model's weights in the order of their registration, and starts to read the first.
  const std::deque<StreamedWeight>& open(std::deque<StreamedWeight> weights, bool use_page_cache) {
    const std::lock_guard lock(mutex_);
    weights_ = std::move(weights);
    if (use_page_cache) slots_.use_page_cache();
    predictor_.presume_order(weights_);
    prefetch();
    return weights_;
  }

  /// One slot for each of the rows, filled or being filled. They must fit the window together. The
  /// caller owes one call of finish() for the lot, and one of let_go() for each.
  [[nodiscard]] Reserved reserve(const WantedRows& wanted, bool in_sequence) {
    Reserved reserved(wanted.size());
    // One op at a time looks for room, so that small ops cannot starve a large one.
    const std::lock_guard turn(turn_);
    std::unique_lock lock(mutex_);
    ++ops_served_;
    for (const WeightRows& rows : wanted) {
      slots_.forget_if_failed(rows);
      const bool hit = slots_.find(rows) != nullptr;
      ++(hit ? counters_.hits : counters_.misses);
      predictor_.note_use(rows, in_sequence, hit);
    }
    while (!admit(wanted)) await_release(wanted, lock);
    for (std::size_t i = 0; i < wanted.size(); ++i)
      slots_.note_use(*(reserved[i] = slots_.find(wanted[i])));
    for (Slot* slot : reserved) {
      ++slot->running;
      ++slot->held;
    }
    prefetch();
    return reserved;
  }

  /// No tensor of this reservation points into the slot any more.
  void let_go(Slot& slot) noexcept {
    const std::lock_guard lock(mutex_);
    --slot.held;
    slots_.note_end_of_use(slot);
  }

  /// The op has ended.
  void finish(const Reserved& reserved) noexcept {
    const std::lock_guard lock(mutex_);
    for (Slot* slot : reserved) --slot->running;
    released_.notify_all();
    prefetch();
  }

 private:
  static constexpr int kMostAhead = 64;
  /// A prefetched slot that is no longer predicted is kept for this many more ops before another
  /// prefetch may evict it.
  static constexpr int kPatience = 16;

  /// Gives each of the rows a slot, or returns false.
  bool admit(const WantedRows& wanted) {
    const auto is_wanted = [&](const Slot& slot) {
      return slots_.find(slot.rows()) == &slot &&
             std::find(wanted.begin(), wanted.end(), slot.rows()) != wanted.end();
    };
    const auto place_missing = [&](const auto& may_evict) {
      WantedRows missing;
      for (const WeightRows& rows : wanted) {
        if (slots_.find(rows) == nullptr) missing.push_back(rows);
      }
      return slots_.place(missing,
                          [&](const Slot& slot) { return may_evict(slot) && !is_wanted(slot); });
    };
    const auto is_idle = std::mem_fn(&Slot::is_idle);
    if (place_missing([&](const Slot& slot) { return is_spare(slot); }) || place_missing(is_idle))
      return true;
    if (any_running()) return false;
    // The op's own slots may be what splits the room.
    for (const WeightRows& rows : wanted) {
      if (Slot* slot = slots_.find(rows); slot != nullptr && slot->is_idle()) slots_.evict(*slot);
    }
    return place_missing(is_idle);
  }

  void await_release(const WantedRows& wanted, std::unique_lock<std::mutex>& lock) {
    if (!any_running()) {
      std::set<std::string> kept;
      for (const auto& [begin, slot] : slots_.arena().slots()) {
        if (slot->held > 0) kept.insert(slot->rows().weight->name);
      }
      fail<BudgetError>("there is no room for ", wanted[0].weight->name,
                        ", since an earlier op kept a "
                        "tensor that points into ",
                        join(kept), ". Have it keep a clone() instead");
    }
    waiting_ = true;
    released_.wait(lock);
    waiting_ = false;
  }

  [[nodiscard]] bool any_running() const {
    const auto& all = slots_.arena().slots();
    return std::any_of(all.begin(), all.end(),
                       [](const auto& entry) { return entry.second->running > 0; });
  }

  [[nodiscard]] bool is_spare(const Slot& slot) const {
    return slot.is_idle() && slot.wanted_until < ops_served_;
  }

  /// Follows this thread's prediction, into the next pass too, for as long as there is spare room.
  void prefetch() noexcept {
    try {
      const WeightRows start = predictor_.last_used();
      WeightRows rows = start;
      for (int ahead = 0; ahead < kMostAhead && !waiting_; ++ahead) {
        const WeightRows* next = predictor_.next(rows);
        if (next == nullptr || *next == start) return;
        rows = *next;
        const auto spare = [&](const Slot& slot) { return is_spare(slot); };
        if (slots_.find(rows) == nullptr && !slots_.place({rows}, spare)) return;
        slots_.find(rows)->wanted_until = ops_served_ + kPatience;
      }
    } catch (const std::exception&) {
      // The op that needs the weight will meet the fault again, and report it.
      return;
    }
  }

  LiveCounters& counters_;
  std::mutex turn_;
  /// Guards all below.
  std::mutex mutex_;
  std::condition_variable released_;
  bool waiting_ = false;
  std::int64_t ops_served_ = 1;
  std::deque<StreamedWeight> weights_;
  Predictor predictor_;
  Slots slots_;
};

}  // namespace bigtorch::detail
