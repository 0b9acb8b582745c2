#pragma once

#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "bigtorch/detail/io/allocate.h"
#include "bigtorch/detail/io/copier.h"
#include "bigtorch/detail/memory/predictor.h"

namespace bigtorch::detail {

/// Some rows of a weight, in an arena or on their way there.
struct Slot {
  Rows rows;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  std::byte* data = nullptr;
  Copier::Ticket filling;
  /// Ops that are using it now, and storages that point into it. A storage can outlive its op.
  int running = 0;
  int held = 0;
  bool used = false;
  /// A prefetch may not replace it before this tick.
  std::int64_t wanted_until = 0;
  /// On an accelerator, for each stream: the end of the last op that read it.
  std::unordered_map<c10::Stream, c10::Event> last_reads;

  [[nodiscard]] bool is_idle() const { return running == 0 && held == 0; }
};

/// One block of a device's memory, handed out as a ring. It is taken whole and at once, so the
/// budget is exact and no page is faulted in twice. Not thread-safe.
class Arena {
 public:
  Arena(c10::Device device, std::int64_t capacity) : capacity_(capacity) {
    if (device.is_cpu()) {
      host_ = std::make_unique<HostMemory>(capacity);
      base_ = host_->data();
      for (std::int64_t at = 0; at < capacity; at += kPage) base_[at] = {};
    } else {
      device_memory_ = allocate_on(device, capacity);
      base_ = static_cast<std::byte*>(device_memory_.data_ptr());
    }
  }

  [[nodiscard]] std::byte* base() const { return base_; }
  [[nodiscard]] std::int64_t capacity() const { return capacity_; }
  [[nodiscard]] std::int64_t used() const { return used_; }
  [[nodiscard]] const auto& slots() const { return by_begin_; }

  [[nodiscard]] Slot* find(const Rows& rows) const {
    const auto slot = by_rows_.find(rows);
    return slot == by_rows_.end() ? nullptr : slot->second;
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

  Slot& add(const Rows& rows, std::int64_t begin, std::int64_t end) {
    auto slot = std::make_unique<Slot>();
    slot->rows = rows;
    slot->begin = begin;
    slot->end = cursor_ = end;
    Slot& added = *by_begin_.emplace(begin, std::move(slot)).first->second;
    used_ += end - begin;
    by_rows_[rows] = &added;
    return added;
  }

  /// The slot stays until it is removed, but is found no more.
  void disown(const Slot& slot) {
    if (find(slot.rows) == &slot) by_rows_.erase(slot.rows);
  }

  void remove(const Slot& slot) {
    disown(slot);
    used_ -= slot.end - slot.begin;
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

  std::unique_ptr<HostMemory> host_;
  at::Tensor device_memory_;
  std::byte* base_ = nullptr;
  std::int64_t capacity_;
  std::int64_t cursor_ = 0;
  std::int64_t used_ = 0;
  Slots by_begin_;
  std::unordered_map<Rows, Slot*, Rows::Hash> by_rows_;
};

}  // namespace bigtorch::detail
