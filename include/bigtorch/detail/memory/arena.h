#pragma once

#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "bigtorch/detail/memory/placed_rows.h"
#include "bigtorch/detail/memory/residents.h"

namespace bigtorch::detail {

/// Some rows of a weight, in an arena or on their way there.
struct Slot {
  PlacedRows placed;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  Readers::Ticket filling{};
  /// The rows in RAM that it is filled from, if it is not read from the weight's own source.
  Residents::Held source{};
  /// Ops that are using it now, and loans of it that some tensor still points into. A loan can
  /// outlive its op, if the op keeps the tensor.
  int running = 0;
  int held = 0;
  /// The ops that have asked for it.
  int uses = 0;
  /// A prefetch may not replace it before the window has served this many ops.
  std::int64_t wanted_until = 0;
  /// On an accelerator, for each stream: the end of the last op that read it.
  std::unordered_map<c10::Stream, std::unique_ptr<Event>> last_reads{};

  [[nodiscard]] const WeightRows& rows() const { return placed.wanted(); }
  [[nodiscard]] bool is_idle() const { return running == 0 && held == 0; }
};

/// Divides a range of bytes into slots, which it hands out as a ring. It is not thread-safe.
class Arena {
 public:
  explicit Arena(std::int64_t capacity) : capacity_(capacity) {}

  /// By their start.
  [[nodiscard]] const auto& slots() const { return by_begin_; }

  [[nodiscard]] Slot* find(const WeightRows& rows) const {
    const auto slot = by_rows_.find(rows);
    return slot == by_rows_.end() ? nullptr : slot->second;
  }

  /// The slot that the ring will reach next, of which there must be one.
  [[nodiscard]] Slot& oldest() const {
    const auto slot = first_past(cursor_);
    return *(slot == by_begin_.end() ? by_begin_.begin() : slot)->second;
  }

  /// The start of the next `bytes` that hold only slots which `may_evict` allows.
  template <class Test>
  [[nodiscard]] std::optional<std::int64_t> find_room(std::int64_t bytes,
                                                      const Test& may_evict) const {
    for (std::int64_t begin : {cursor_, std::int64_t{0}}) {
      for (auto slot = first_past(begin); begin + bytes <= capacity_; ++slot) {
        if (slot == by_begin_.end() || slot->first >= begin + bytes) return begin;
        if (!may_evict(*slot->second)) begin = slot->second->end;
      }
    }
    return std::nullopt;
  }

  /// Null once the range is free.
  [[nodiscard]] Slot* first_within(std::int64_t begin, std::int64_t end) const {
    const auto slot = first_past(begin);
    return slot != by_begin_.end() && slot->first < end ? slot->second.get() : nullptr;
  }

  /// No rows lead to the new slot until it is published.
  Slot& add(PlacedRows placed, std::int64_t begin, std::int64_t end) {
    check_invariant(end <= capacity_ && first_within(begin, end) == nullptr,
                    "slots do not overlap");
    auto slot = std::make_unique<Slot>(Slot{std::move(placed), begin, end});
    cursor_ = end;
    return *by_begin_.emplace(begin, std::move(slot)).first->second;
  }

  void publish(Slot& slot) { by_rows_[slot.rows()] = &slot; }

  /// The slot stays until it is removed, but is found no more.
  void withdraw(const Slot& slot) {
    if (find(slot.rows()) == &slot) by_rows_.erase(slot.rows());
  }

  void remove(const Slot& slot) {
    withdraw(slot);
    by_begin_.erase(std::int64_t{slot.begin});
  }

 private:
  using Slots = std::map<std::int64_t, std::unique_ptr<Slot>>;

  /// The first slot that ends after `offset`.
  [[nodiscard]] Slots::const_iterator first_past(std::int64_t offset) const {
    const auto slot = by_begin_.upper_bound(offset);
    return slot != by_begin_.begin() && std::prev(slot)->second->end > offset ? std::prev(slot)
                                                                              : slot;
  }

  std::int64_t capacity_;
  std::int64_t cursor_ = 0;
  Slots by_begin_;
  std::unordered_map<WeightRows, Slot*, WeightRows::Hash> by_rows_;
};

}  // namespace bigtorch::detail
