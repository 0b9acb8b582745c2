#pragma once

// Note [Waiting for room]
// An op reserves all its streamed weights at once, so two ops never each hold half of what they
// need. It may evict prefetched slots, and waits only for slots that running ops use, since those
// end by themselves. A slot that a tensor still points into after its op is never waited for: the
// reservation throws and names it. On an accelerator the host does not wait to reuse a slot; the
// side stream does, on an event recorded after the slot's last op.

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "bigtorch/detail/memory/predictor.h"
#include "bigtorch/detail/memory/slots.h"

namespace bigtorch::detail {

/// The memory through which streamed weights pass, on one device. It decides which op gets room and
/// what is read ahead. Any thread may call it.
class Window {
 public:
  struct Reservation {
    Slot* slot = nullptr;
    /// Whether the rows were read for this op, and not left over from another.
    bool is_first_use = false;
  };
  using Reserved = c10::SmallVector<Reservation, 4>;

  /// It has no memory until it is resized. `residents` are those of its device, which need no
  /// slots, and `ram` is as for Slots.
  Window(Readers& readers, Residents& residents, Residents* ram)
      : readers_(readers), residents_(residents), ram_(ram) {}

  [[nodiscard]] const c10::Storage& memory() const { return slots_->memory(); }
  [[nodiscard]] std::int64_t capacity() const { return capacity_; }

  /// No op may be running. Throws BudgetError.
  void resize(std::int64_t capacity) {
    const std::lock_guard lock(mutex_);
    if (capacity == capacity_) return;
    if (slots_) refuse_if_held("the window cannot be resized");
    close();
    if (capacity > 0) slots_.emplace(residents_.device(), capacity, readers_, ram_);
    capacity_ = capacity;
  }

  /// Ends all reads, and forgets what has been read ahead. No op may be running.
  void clear() {
    const std::lock_guard lock(mutex_);
    if (slots_) slots_->clear(std::mem_fn(&Slot::is_idle));
  }

  /// Learns of a model's weights, and starts to read the first.
  void open(const StreamedModel& model) {
    const std::lock_guard lock(mutex_);
    predictor_.presume_order(model.weights, residents_.device());
    prefetch();
  }

  /// No op may be using the model. With `closes`, no other is left, and the memory goes too.
  void forget(const StreamedModel* model, bool closes) noexcept {
    const std::lock_guard lock(mutex_);
    predictor_.forget(model);
    if (closes) close();
    if (slots_) slots_->clear([&](const Slot& slot) { return slot.rows().weight->model == model; });
  }

  /// Notes the use of rows that needed no slot, so that the order of use stays known.
  void pass_by(const WeightRows& rows, bool in_sequence) {
    const std::lock_guard lock(mutex_);
    predictor_.note_use(rows, in_sequence, /*was_prefetched=*/true);
  }

  /// Starts to read rows that are certain to be asked for soon, as far as there is spare room.
  void expect(c10::ArrayRef<WeightRows> coming) {
    const std::lock_guard lock(mutex_);
    for (const WeightRows& rows : coming) {
      if (!slots_ || waiting_ || !read_ahead(rows, kPatience + std::ssize(coming))) return;
    }
  }

  /// One slot for each of the rows, filled or being filled. They must fit the window together. The
  /// caller owes one call of finish() for the lot, and one of let_go() for each. `riders` is the
  /// number of threads that are about to ask for the same: see Note [Convoy].
  [[nodiscard]] Reserved reserve(const WantedRows& wanted, bool in_sequence, int riders) {
    Reserved reserved(wanted.size());
    // One op at a time looks for room, so that small ops cannot starve a large one.
    const std::lock_guard turn(turn_);
    std::unique_lock lock(mutex_);
    ++ops_served_;
    for (const WeightRows& rows : wanted) {
      slots_->forget_if_failed(rows);
      const bool hit = slots_->find(rows) != nullptr;
      ++(hit ? rows.weight->tally->hits : rows.weight->tally->misses);
      predictor_.note_use(rows, in_sequence, hit);
    }
    while (!admit(wanted)) await_release(wanted, lock);
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      Slot& slot = *slots_->find(wanted[i]);
      reserved[i] = {&slot, /*is_first_use=*/slot.uses == 0};
      ++slot.running;
      ++slot.held;
      slot.wanted_until = ++slot.uses < riders ? ops_served_ + kPatience + riders : 0;
      wanted[i].weight->was_used = true;
    }
    prefetch();
    return reserved;
  }

  /// No tensor of this reservation points into the slot any more.
  void let_go(Slot& slot) noexcept {
    const std::lock_guard lock(mutex_);
    --slot.held;
    slots_->note_end_of_use(slot);
  }

  /// The op has ended.
  void finish(const Reserved& reserved) noexcept {
    const std::lock_guard lock(mutex_);
    for (const Reservation& each : reserved) --each.slot->running;
    released_.notify_all();
    prefetch();
  }

 private:
  /// How far a prediction is followed: in slots, and in steps with those of resident weights.
  static constexpr int kMostAhead = 64;
  static constexpr int kMostSteps = 512;
  /// A prefetched slot that is no longer predicted is kept for this many more ops before another
  /// prefetch may evict it.
  static constexpr int kPatience = 16;

  /// Gives each of the rows a slot, or returns false.
  bool admit(const WantedRows& wanted) {
    const auto is_wanted = [&](const Slot& slot) {
      return slots_->find(slot.rows()) == &slot &&
             std::find(wanted.begin(), wanted.end(), slot.rows()) != wanted.end();
    };
    const auto place_missing = [&](const auto& may_evict) {
      WantedRows missing;
      for (const WeightRows& rows : wanted) {
        if (slots_->find(rows) == nullptr) missing.push_back(rows);
      }
      return slots_->place(missing,
                           [&](const Slot& slot) { return may_evict(slot) && !is_wanted(slot); });
    };
    const auto is_idle = std::mem_fn(&Slot::is_idle);
    if (place_missing([&](const Slot& slot) { return is_spare(slot); }) || place_missing(is_idle))
      return true;
    if (any_running()) return false;
    // The op's own slots may be what splits the room.
    for (const WeightRows& rows : wanted) {
      if (Slot* slot = slots_->find(rows); slot != nullptr && slot->is_idle()) slots_->evict(*slot);
    }
    return place_missing(is_idle);
  }

  void close() noexcept {
    capacity_ = 0;
    slots_.reset();
  }

  /// No op may be running.
  void refuse_if_held(const std::string& consequence) const {
    std::set<std::string> kept;
    for (const auto& [begin, slot] : slots_->arena().slots()) {
      if (slot->held > 0) kept.insert(slot->rows().weight->name);
    }
    if (kept.empty()) return;
    fail<BudgetError>(consequence, ", since an earlier op kept a tensor that points into ",
                      join(kept), ". Have it keep a clone() instead");
  }

  void await_release(const WantedRows& wanted, std::unique_lock<std::mutex>& lock) {
    if (!any_running()) refuse_if_held("there is no room for " + wanted[0].weight->name);
    check_invariant(any_running(), "rows that fit the window get room in an idle one");
    waiting_ = true;
    released_.wait(lock);
    waiting_ = false;
  }

  [[nodiscard]] bool any_running() const {
    const auto& all = slots_->arena().slots();
    return std::any_of(all.begin(), all.end(),
                       [](const auto& entry) { return entry.second->running > 0; });
  }

  [[nodiscard]] bool is_spare(const Slot& slot) const {
    return slot.is_idle() && slot.wanted_until < ops_served_;
  }

  [[nodiscard]] bool needs_slot(const WeightRows& rows) const {
    const std::int64_t resident = rows.weight->tally->resident_bytes;
    // The first test spares the others' lock.
    if (resident > 0 && (resident == rows.weight->bytes || residents_.has(rows))) return false;
    return rows.footprint(residents_.device()) <= capacity_;
  }

  /// Returns false if they need a slot and there is no spare room. Their slot is then kept for that
  /// many ops.
  bool read_ahead(const WeightRows& rows, std::int64_t ops) {
    if (slots_->find(rows) == nullptr) {
      if (!needs_slot(rows)) return true;
      if (!slots_->place({rows}, [&](const Slot& slot) { return is_spare(slot); })) return false;
    }
    slots_->find(rows)->wanted_until = ops_served_ + ops;
    return true;
  }

  /// Follows this thread's prediction, into the next pass too, for as long as there is spare room.
  void prefetch() noexcept {
    if (!slots_) return;
    try {
      Predictor::Position at = predictor_.position();
      const WeightRows start = at.last;
      for (int ahead = 0, steps = 0; ahead < kMostAhead && steps < kMostSteps && !waiting_;
           ++steps) {
        const WeightRows* next = predictor_.next(at);
        if (next == nullptr || *next == start) return;
        at = {at.last, *next};
        if (!read_ahead(at.last, kPatience)) return;
        ahead += slots_->find(at.last) != nullptr ? 1 : 0;
      }
    } catch (const std::exception&) {
      // The op that needs the weight will meet the fault again, and report it.
      return;
    }
  }

  Readers& readers_;
  Residents& residents_;
  Residents* const ram_;
  std::atomic<std::int64_t> capacity_ = 0;
  std::mutex turn_;
  /// Guards all below.
  std::mutex mutex_;
  std::condition_variable released_;
  bool waiting_ = false;
  std::int64_t ops_served_ = 1;
  Predictor predictor_;
  std::optional<Slots> slots_;
};

}  // namespace bigtorch::detail
