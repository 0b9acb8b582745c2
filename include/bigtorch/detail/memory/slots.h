#pragma once

#include <algorithm>
#include <vector>

#include "bigtorch/detail/memory/arena.h"

namespace bigtorch::detail {

/// A window's memory, and the reads and device events by which its slots are filled and reused. It
/// is not thread-safe, and never waits.
class Slots {
 public:
  /// The memory is taken whole and at once, so that no page is faulted in while the model runs.
  /// `ram` may be null. Rows that are resident there are copied from there.
  Slots(c10::Device device, std::int64_t capacity, Readers& readers, Residents* ram)
      : readers_(readers),
        ram_(ram),
        lease_(readers.ledger().lease(device, capacity)),
        memory_(allocate(device, capacity)),
        arena_(capacity) {
    if (!device.is_cpu()) readers.follow_current_stream(device);
    for (std::int64_t at = 0; device.is_cpu() && at < capacity; at += kPage)
      bytes_of(memory_)[at] = {};
  }
  Slots(const Slots&) = delete;
  Slots& operator=(const Slots&) = delete;

  ~Slots() {
    clear([](const Slot&) { return true; });
  }

  [[nodiscard]] const c10::Storage& memory() const { return memory_; }
  [[nodiscard]] const Arena& arena() const { return arena_; }
  [[nodiscard]] Slot* find(const WeightRows& rows) const { return arena_.find(rows); }

  /// Starts to fetch the rows into one run of memory, if the slots that `may_evict` allows leave
  /// one.
  template <class Test>
  bool place(c10::ArrayRef<WeightRows> wanted, const Test& may_evict) {
    const std::int64_t bytes = footprint(wanted, memory_.device());
    if (bytes == 0) return true;
    // Each slot costs about a kilobyte of bookkeeping, however few bytes it has.
    while (arena_.slots().size() > kMostSlots && may_evict(arena_.oldest())) evict(arena_.oldest());
    const auto room = arena_.find_room(bytes, may_evict);
    if (!room) return false;
    while (Slot* slot = arena_.first_within(*room, *room + bytes)) evict(*slot);
    std::int64_t begin = *room;
    for (const WeightRows& rows : wanted) begin = fill(rows, begin).end;
    return true;
  }

  /// A read into the slot may still be running. Whatever takes its place then waits for that read,
  /// on a reader's thread.
  void evict(Slot& slot) {
    arena_.withdraw(slot);
    if (slot.filling && !readers_.cancel(slot.filling))
      cancelled_.push_back({slot.begin, slot.end, slot.filling, slot.source});
    for (const auto& [stream, event] : slot.last_reads)
      event->block(readers_.stream(memory_.device()));
    if (slot.uses == 0) slot.rows().weight->tally->bytes_wasted += slot.rows().bytes();
    arena_.remove(slot);
  }

  /// Removes the slots that pass `test`. Afterwards no read touches their weights' sources.
  template <class Test>
  void clear(const Test& test) noexcept {
    for (const CancelledRead& read : cancelled_) readers_.abandon(read.job);
    cancelled_.clear();
    for (auto next = arena_.slots().begin(); next != arena_.slots().end();) {
      Slot& slot = *(next++)->second;
      if (!test(slot)) continue;
      if (slot.filling) readers_.abandon(slot.filling);
      for (const auto& read : slot.last_reads) clean_up([&] { read.second->synchronize(); });
      arena_.remove(slot);
    }
  }

  /// Makes the next use of these rows read them again, if the read for them has failed.
  void forget_if_failed(const WeightRows& rows) {
    const Slot* slot = arena_.find(rows);
    if (slot != nullptr && readers_.has_failed(slot->filling)) arena_.withdraw(*slot);
  }

  /// On an accelerator, the slot may be reused once the current stream has come this far.
  void note_end_of_use(Slot& slot) noexcept {
    if (memory_.device().is_cpu()) return;
    clean_up([&] {
      const c10::Stream stream = current_stream(memory_.device());
      slot.last_reads.insert_or_assign(stream, std::make_unique<Event>(stream));
    });
  }

 private:
  static constexpr std::size_t kMostSlots = 1024;

  struct CancelledRead {
    std::int64_t begin;
    std::int64_t end;
    Readers::Ticket job;
    Residents::Held source;
  };

  Slot& fill(const WeightRows& rows, std::int64_t begin) {
    // The first pass goes straight to the disk, which is the faster start.
    const StreamedWeight& weight = *rows.weight;
    const bool caches = weight.model->uses_page_cache && weight.was_used;
    Readers::JobOptions options{caches ? Cache::kFill : Cache::kBypass};
    const std::int64_t end = begin + rows.footprint(memory_.device());
    std::erase_if(cancelled_, [&](const CancelledRead& read) { return readers_.cancel(read.job); });
    for (const CancelledRead& read : cancelled_) {
      if (read.begin < end && begin < read.end) options.after.push_back(read.job);
    }
    Slot& slot = arena_.add({rows, begin, memory_.device(), options.cache}, begin, end);
    if (weight.may_stay_in_ram) slot.source = ram_->use(rows, readers_.stream(weight.device));
    slot.filling = slot.placed.read(memory_, readers_, std::move(options),
                                    slot.source ? &slot.source->stored : nullptr);
    arena_.publish(slot);
    return slot;
  }

  Readers& readers_;
  Residents* ram_;
  Lease lease_;
  c10::Storage memory_;
  Arena arena_;
  std::vector<CancelledRead> cancelled_;
};

}  // namespace bigtorch::detail
