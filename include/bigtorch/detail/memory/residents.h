#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "bigtorch/detail/core/event.h"
#include "bigtorch/detail/memory/usage.h"

namespace bigtorch::detail {

/// The current stream of an accelerator, and nothing for the CPU.
[[nodiscard]] inline std::optional<c10::Stream> stream_of(c10::Device device) {
  return device.is_cpu() ? std::nullopt : std::optional(current_stream(device));
}

/// The part of a device's budget that holds rows of streamed weights for as long as they are worth
/// it. See Note [What stays resident]. Any thread may call it.
class Residents {
 public:
  /// Some of the capacity, which is taken until this ends.
  class Claim {
   public:
    Claim(Residents& residents, std::int64_t bytes)
        : lease_(residents.ledger_->lease(residents.device_, bytes)),
          residents_(&residents),
          bytes_(bytes) {
      residents.used_ += bytes;
    }
    Claim(Claim&& other) noexcept
        : lease_(std::move(other.lease_)),
          residents_(std::exchange(other.residents_, nullptr)),
          bytes_(other.bytes_),
          memory_(std::move(other.memory_)) {}
    Claim& operator=(Claim&&) = delete;
    ~Claim() {
      if (residents_ == nullptr) return;
      memory_ = {};
      lease_ = {};
      residents_->used_ -= bytes_;
      residents_->announce_change();
    }

    [[nodiscard]] std::int64_t bytes() const { return bytes_; }

    /// The memory of the rows that made room, if it has just that size. New pages would cost more
    /// than the read that they are to save.
    [[nodiscard]] c10::Storage take_memory(std::int64_t bytes) {
      c10::Storage memory = std::exchange(memory_, {});
      return memory && size_of(memory) == bytes ? memory : c10::Storage();
    }

   private:
    friend class Residents;
    Lease lease_;
    Residents* residents_;
    std::int64_t bytes_;
    c10::Storage memory_;
  };

  /// Rows in memory. They count for as long as anything holds this, even once they are dropped.
  struct Entry {
    Claim claim;
    StoredRows stored;
    /// On an accelerator, the end of the copy that filled them, if it may still be running.
    std::optional<Event> filled{};
    /// The accelerator's streams that have read them.
    std::vector<c10::Stream> streams{};

    Entry(Claim claim, StoredRows stored) : claim(std::move(claim)), stored(std::move(stored)) {}
    ~Entry() {
      for (const c10::Stream& stream : streams) clean_up([&] { Event(stream).synchronize(); });
    }
  };
  using Held = std::shared_ptr<Entry>;

  Residents(c10::Device device, std::shared_ptr<Ledger> ledger)
      : device_(device), ledger_(std::move(ledger)), usage_(device) {}
  ~Residents() { entries_.clear(); }
  Residents(const Residents&) = delete;
  Residents& operator=(const Residents&) = delete;

  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] std::int64_t capacity() const { return capacity_; }
  [[nodiscard]] std::int64_t free() const { return capacity_ - used_; }

  /// An entry that has at least these rows, or null. It counts as a use of `share` of them.
  /// `stream` is the accelerator's stream that will read it, if one will.
  [[nodiscard]] Held use(const WeightRows& rows, const std::optional<c10::Stream>& stream,
                         double share = 1) {
    if (!rows.weight->follows_use) return nullptr;
    const std::lock_guard lock(mutex_);
    const auto found = find(rows);
    if (found == entries_.end()) return nullptr;
    usage_.note_use(found->first, share * rows.share_of(found->first));
    Entry& entry = *found->second;
    if (stream && std::ranges::count(entry.streams, *stream) == 0) {
      if (entry.filled) entry.filled->block(*stream);
      entry.streams.push_back(*stream);
    }
    return found->second;
  }

  /// Whether use() would find them.
  [[nodiscard]] bool has(const WeightRows& rows) {
    const std::lock_guard lock(mutex_);
    return find(rows) != entries_.end();
  }

  /// Notes a use that found the rows still in the window.
  void note_free_use(const WeightRows& rows) {
    const std::lock_guard lock(mutex_);
    if (rows.resident_bytes(device_) <= capacity_) usage_.note_use(rows, 0);
  }

  /// Notes that `share` of the rows had to be read. Returns room for all of them if they deserve
  /// it. With `reuses_memory`, that may come with the memory of the rows that made room.
  [[nodiscard]] std::optional<Claim> note_read(const WeightRows& rows, double share,
                                               bool reuses_memory = false) {
    const std::lock_guard lock(mutex_);
    if (entries_.contains(rows)) return std::nullopt;
    const auto victims = usage_.note_read(rows, share, capacity_, free(), [&](const auto& other) {
      return entries_.at(other).use_count() == 1;
    });
    if (!victims || is_claiming_) return std::nullopt;
    const std::int64_t bytes = rows.resident_bytes(device_);
    c10::Storage memory;
    for (const WeightRows& victim : *victims) {
      const auto& parts = entries_.at(victim)->stored.parts;
      if (device_.is_cpu() && size_of(parts[0].storage()) == bytes) memory = parts[0].storage();
      drop(victim);
    }
    auto claim = std::make_optional<Claim>(*this, bytes);
    if (reuses_memory && memory && memory.use_count() == 1) claim->memory_ = std::move(memory);
    return claim;
  }

  /// Only room that is free.
  [[nodiscard]] std::optional<Claim> try_claim(std::int64_t bytes) {
    const std::lock_guard lock(mutex_);
    if (is_claiming_ || bytes > free()) return std::nullopt;
    return std::make_optional<Claim>(*this, bytes);
  }

  /// Lets one op at a time call claim(). See Note [Order of waiting].
  [[nodiscard]] std::mutex& turn() { return turn_; }

  /// Room that an op cannot run without, for which the least used rows go. `spared` are the entries
  /// that the caller holds. Returns nothing if there is too little room beside those.
  [[nodiscard]] std::optional<Claim> claim(std::int64_t bytes, const std::vector<Held>& spared) {
    std::unique_lock lock(mutex_);
    // A window holds an entry in RAM for as long as it likes, so that is never waited for.
    const auto may_drop = [&](const WeightRows& rows) {
      const Held& entry = entries_.at(rows);
      return std::ranges::count(spared, entry) == 0 &&
             (entry.use_count() == 1 || rows.weight->device == device_);
    };
    while (bytes > free()) {
      const int seen = changes_;
      std::int64_t room = capacity_ - bytes;
      for (const auto& [rows, entry] : entries_) room -= may_drop(rows) ? 0 : entry->claim.bytes();
      if (room < 0) return std::nullopt;
      for (const WeightRows& victim : usage_.beyond(room, may_drop)) drop(victim);
      if (bytes <= free()) break;
      is_claiming_ = true;
      lock.unlock();
      changes_.wait(seen);
      lock.lock();
      is_claiming_ = false;
    }
    return std::make_optional<Claim>(*this, bytes);
  }

  /// Keeps the entry, unless another thread was quicker. `is_outsize` says that the rows do not fit
  /// the window.
  void add(const StreamedWeight& weight, const Held& entry, bool is_outsize = false) {
    const WeightRows rows{&weight, entry->stored.rows};
    const std::lock_guard lock(mutex_);
    // This may allocate, so it goes before the entry does.
    usage_.set_resident(rows, false);
    if (entries_.try_emplace(rows, entry).second) count_bytes(rows, 1);
    usage_.set_resident(rows, true);
    if (is_outsize) usage_.note_outsize(rows);
    announce_change();
  }

  /// No op may be running, and no window may hold an entry.
  void set_capacity(std::int64_t bytes) {
    const std::lock_guard lock(mutex_);
    for (const auto& rows : usage_.beyond(bytes, [](const auto&) { return true; })) drop(rows);
    if (capacity_.exchange(bytes) != bytes) usage_.choose(bytes);
  }

  /// The model's rows go, and the capacity grows by the other `bytes` that the model had.
  void forget(const StreamedModel* model, std::int64_t bytes) noexcept {
    const std::lock_guard lock(mutex_);
    std::erase_if(entries_, [&](const auto& entry) {
      if (entry.first.weight->model == model) count_bytes(entry.first, -1);
      return entry.first.weight->model == model;
    });
    usage_.forget(model);
    capacity_ += bytes;
  }

 private:
  using Entries = std::unordered_map<WeightRows, Held, WeightRows::Hash>;

  [[nodiscard]] Entries::iterator find(const WeightRows& rows) {
    const WeightRows whole = WeightRows::all_of(*rows.weight);
    auto found = entries_.find(whole);
    if (found == entries_.end() && rows.weight->cost.shares)
      found = entries_.find(rows.enclosing());
    return found != entries_.end() || rows == whole ? found : entries_.find(rows);
  }

  void drop(const WeightRows& rows) {
    usage_.set_resident(rows, false);
    count_bytes(rows, -1);
    entries_.erase(rows);
  }

  void count_bytes(const WeightRows& rows, std::int64_t sign) const {
    if (rows.weight->device == device_) rows.weight->tally->resident_bytes += sign * rows.bytes();
  }

  void announce_change() {
    ++changes_;
    changes_.notify_all();
  }

  const c10::Device device_;
  const std::shared_ptr<Ledger> ledger_;
  std::atomic<std::int64_t> capacity_ = 0;
  /// It grows only under the mutex.
  std::atomic<std::int64_t> used_ = 0;
  std::atomic<int> changes_ = 0;
  std::mutex turn_;
  /// Guards all below.
  std::mutex mutex_;
  bool is_claiming_ = false;
  Usage usage_;
  Entries entries_;
};

}  // namespace bigtorch::detail
