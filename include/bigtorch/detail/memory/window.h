#pragma once

// Note [Leases]
// An op reserves all its streamed weights at once, so two ops never hold half of what each needs.
// Demand evicts prefetches, and waits only for slots that running ops hold, since those end by
// themselves. A slot that is held after its op, as autograd may hold it, is never waited for: the
// reservation throws and names it. On an accelerator the host does not wait for reuse; the side
// stream does, on an event recorded after the slot's last op.

#include <ATen/record_function.h>

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "bigtorch/detail/memory/arena.h"
#include "bigtorch/detail/plan/cost.h"
#include "bigtorch/offload/counters.h"

namespace bigtorch::detail {

struct StreamedWeight {
  std::string name;
  /// Of rank 1 or more.
  LazyTensor source;
  at::ScalarType dtype;
  WeightCost cost;
  std::int64_t phase = streamed_phase_of(source, dtype);
  std::int64_t row_bytes = byte_size(source.sizes().slice(1), dtype);
};

/// The memory through which a model's streamed weights pass, on one device. Thread-safe.
class Window : public std::enable_shared_from_this<Window> {
 public:
  struct Options {
    c10::Device device;
    std::int64_t staging_bytes;
    /// RAM is plentiful beyond the budget, so the page cache may keep the streamed weights.
    bool use_page_cache;
  };

  /// An op's weights, ready on the current stream. Drop every tensor made from them first.
  class Reservation {
   public:
    Reservation(std::shared_ptr<Window> window, const std::vector<Rows>& wanted, bool in_sequence)
        : running_{std::move(window), {}} {
      try {
        running_.window->reserve(wanted, in_sequence, running_.slots, storages_);
      } catch (const CheckpointError&) {
        // The fault may be that of a prefetch, and over by now.
        running_.window->finish(std::exchange(running_.slots, {}));
        running_.window->reserve(wanted, in_sequence, running_.slots, storages_);
      }
    }
    [[nodiscard]] const std::vector<c10::Storage>& storages() const { return storages_; }

   private:
    struct Running {
      std::shared_ptr<Window> window;
      std::vector<Slot*> slots;
      ~Running() {
        if (window) window->finish(slots);
      }
    };
    // In this order, so that a slot is never seen as held but not running unless it has escaped.
    Running running_;
    std::vector<c10::Storage> storages_;
  };

  /// Stands behind the storages of a reservation.
  struct Lease : Backing {
    std::shared_ptr<Window> window;
    Slot* slot = nullptr;
    ~Lease() override {
      if (slot != nullptr) window->let_go(*slot);
    }
  };

  Window(std::vector<StreamedWeight> weights, Arena arena, const Options& options,
         std::shared_ptr<LiveCounters> counters)
      : weights_(std::move(weights)),
        options_(options),
        counters_(std::move(counters)),
        was_used_(weights_.size()),
        arena_(std::move(arena)),
        copier_(options.staging_bytes,
                [this](std::int64_t bytes) { counters_->bytes_read += bytes; }) {
    if (!options.device.is_cpu()) copier_.follow_current_stream(options.device);
    presume_registration_order();
    prefetch(Rows{});
  }

  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window() {
    clean_up([&] {
      for (const auto& [begin, slot] : arena_.slots()) {
        for (const auto& [stream, event] : slot->last_reads) event.synchronize();
      }
    });
  }

  [[nodiscard]] const StreamedWeight& weight(int index) const { return weights_[index]; }
  [[nodiscard]] std::int64_t capacity() const { return arena_.capacity(); }
  [[nodiscard]] Rows all_of(int index) const {
    return {index, 0, weights_[index].source.sizes()[0]};
  }

  [[nodiscard]] std::int64_t footprint(const Rows& rows) const {
    return round_up(address_phase(rows) % unit() + bytes_of(rows), unit()) + period(rows) - unit();
  }

  /// Reads runs of rows into consecutive rows of a new CPU tensor, past the window.
  [[nodiscard]] at::Tensor gather(int index, const std::vector<Rows>& runs) {
    const StreamedWeight& weight = weights_[index];
    Shape sizes(weight.source.sizes().begin(), weight.source.sizes().end());
    sizes[0] = 0;
    for (const Rows& run : runs) sizes[0] += run.end - run.begin;
    at::Tensor result = at::empty(sizes, weight.dtype);
    std::vector<Copier::Ticket> jobs;
    jobs.reserve(runs.size());
    std::int64_t row = 0;
    for (const Rows& run : runs) {
      const LazyTensor part = weight.source.narrow(0, run.begin, run.end - run.begin);
      jobs.push_back(copier_.start(weight.name, part, result.narrow(0, row, run.end - run.begin)));
      row += run.end - run.begin;
    }
    await(jobs);
    return result;
  }

 private:
  static constexpr int kMostAhead = 64;
  /// Reservations for which an unused prefetch is spared once nothing predicts it.
  static constexpr int kPatience = 16;

  [[nodiscard]] std::int64_t unit() const { return alignment(!options_.device.is_cpu()); }
  [[nodiscard]] std::int64_t bytes_of(const Rows& rows) const {
    return (rows.end - rows.begin) * weights_[rows.weight].row_bytes;
  }

  /// The rows' address is this, modulo period(). See Note [Alignment].
  [[nodiscard]] std::int64_t address_phase(const Rows& rows) const {
    const StreamedWeight& weight = weights_[rows.weight];
    return (options_.device.is_cpu() ? weight.phase : 0) + rows.begin * weight.row_bytes;
  }
  [[nodiscard]] std::int64_t period(const Rows& rows) const {
    return options_.device.is_cpu() && bytes_of(rows) >= kDirectReadBytes ? kPage : unit();
  }

  void presume_registration_order() {
    std::vector<Rows> cycle;
    for (int i = 0; i < std::ssize(weights_); ++i) {
      const WeightCost& cost = weights_[i].cost;
      if (cost.use == Use::kEveryPass) cycle.push_back(all_of(i));
      const bool same_expert =
          i > 0 && cost.branch >= 0 && cost.branch == weights_[i - 1].cost.branch;
      if (same_expert) predictor_.presume(all_of(i - 1), all_of(i));
    }
    if (!cycle.empty()) predictor_.presume(Rows{}, cycle[0]);
    for (std::size_t i = 0; i < cycle.size(); ++i)
      predictor_.presume(cycle[i], cycle[(i + 1) % cycle.size()]);
  }

  void reserve(const std::vector<Rows>& wanted, bool in_sequence, std::vector<Slot*>& slots,
               std::vector<c10::Storage>& storages) {
    std::vector<std::shared_ptr<Lease>> leases(wanted.size());
    for (auto& lease : leases) (lease = std::make_shared<Lease>())->window = shared_from_this();
    std::vector<Copier::Ticket> jobs(wanted.size());
    slots.reserve(wanted.size());
    {
      // One op at a time looks for room, so that small ops cannot starve a large one.
      const std::lock_guard turn(turn_);
      std::unique_lock lock(mutex_);
      ++tick_;
      for (const Rows& rows : wanted) note_use(rows, in_sequence);
      while (!admit(wanted)) await_release(wanted, lock);
      for (std::size_t i = 0; i < wanted.size(); ++i) {
        Slot& slot = *arena_.find(wanted[i]);
        ++slot.running;
        ++slot.held;
        slot.used = true;
        slot.wanted_until = 0;
        slots.push_back(leases[i]->slot = &slot);
        jobs[i] = slot.filling;
        was_used_[wanted[i].weight] = true;
      }
      prefetch(last_used_[std::this_thread::get_id()]);
    }
    await(jobs);
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      storages.push_back(
          make_storage(slots[i]->data, bytes_of(wanted[i]), options_.device, leases[i]));
    }
  }

  void note_use(const Rows& rows, bool in_sequence) {
    if (const Slot* slot = arena_.find(rows);
        slot != nullptr && copier_.has_failed(slot->filling)) {
      arena_.disown(*slot);
    }
    const bool hit = arena_.find(rows) != nullptr;
    ++(hit ? counters_->hits : counters_->misses);
    const WeightCost& cost = weights_[rows.weight].cost;
    const bool is_slice = rows != all_of(rows.weight) && !in_sequence;
    if (is_slice && cost.use == Use::kLookup) return;
    Rows& last = last_used_[std::this_thread::get_id()];
    if (last == rows) return;
    const bool enters_expert =
        cost.branch >= 0 && (last.weight < 0 || weights_[last.weight].cost.branch != cost.branch);
    predictor_.observe(last, rows, is_slice || enters_expert, hit);
    last = rows;
  }

  /// Gives each of the rows a slot, or none of them.
  bool admit(const std::vector<Rows>& wanted) {
    const auto is_wanted = [&](const Slot& slot) {
      return arena_.find(slot.rows) == &slot &&
             std::find(wanted.begin(), wanted.end(), slot.rows) != wanted.end();
    };
    const auto place_missing = [&](const auto& may_evict) {
      std::vector<Rows> missing = wanted;
      std::erase_if(missing, [&](const Rows& rows) { return arena_.find(rows) != nullptr; });
      return place(missing, [&](const Slot& slot) { return may_evict(slot) && !is_wanted(slot); });
    };
    const auto is_idle = [](const Slot& slot) { return slot.is_idle(); };
    if (place_missing([&](const Slot& slot) { return is_spare(slot); }) || place_missing(is_idle))
      return true;
    if (any_running()) return false;
    // The op's own slots may be what splits the room.
    for (const Rows& rows : wanted) {
      if (Slot* slot = arena_.find(rows); slot != nullptr && slot->is_idle()) evict(*slot);
    }
    return place_missing(is_idle);
  }

  void await_release(const std::vector<Rows>& wanted, std::unique_lock<std::mutex>& lock) {
    if (!any_running()) fail_for_room(wanted);
    waiting_ = true;
    released_.wait(lock);
    waiting_ = false;
  }

  [[noreturn]] void fail_for_room(const std::vector<Rows>& wanted) const {
    std::set<std::string> names;
    std::int64_t bytes = 0;
    for (const Rows& rows : wanted) {
      names.insert(weights_[rows.weight].name);
      bytes += footprint(rows);
    }
    if (bytes > capacity()) {
      fail<BudgetError>("one op needs ", join(names), " at once, but the window has ",
                        grouped(capacity()), " bytes. Set min_window to at least ", grouped(bytes),
                        ", within max_memory");
    }
    std::set<std::string> pinned;
    for (const auto& [begin, slot] : arena_.slots()) {
      if (slot->held > 0) pinned.insert(weights_[slot->rows.weight].name);
    }
    fail<BudgetError>("there is no room for ", join(names), " while ", join(pinned),
                      " stay pinned by earlier ops. Autograd does that when an input needs a "
                      "gradient: use torch::NoGradGuard");
  }

  [[nodiscard]] bool any_running() const {
    return std::any_of(arena_.slots().begin(), arena_.slots().end(),
                       [](const auto& entry) { return entry.second->running > 0; });
  }

  [[nodiscard]] bool is_spare(const Slot& slot) const {
    return slot.is_idle() && slot.wanted_until < tick_;
  }

  /// Starts fetching the rows into one run of the arena.
  template <class Test>
  bool place(const std::vector<Rows>& all_rows, const Test& may_evict) {
    std::int64_t bytes = 0;
    for (const Rows& rows : all_rows) bytes += footprint(rows);
    if (bytes == 0) return true;
    const auto room = arena_.find_room(bytes, may_evict);
    if (!room) return false;
    while (Slot* slot = arena_.first_within(*room, *room + bytes)) evict(*slot);
    std::int64_t begin = *room;
    for (const Rows& rows : all_rows) begin = fetch(rows, begin).end;
    counters_->peak_window = std::max<std::int64_t>(counters_->peak_window, arena_.used());
    return true;
  }

  Slot& fetch(const Rows& rows, std::int64_t begin) {
    const StreamedWeight& weight = weights_[rows.weight];
    const LazyTensor part = weight.source.narrow(0, rows.begin, rows.end - rows.begin);
    // The first pass goes straight to the disk, which is the faster start.
    const Cache cache =
        options_.use_page_cache && was_used_[rows.weight] ? Cache::kFill : Cache::kBypass;
    std::int64_t shift =
        (address_phase(rows) % period(rows) - begin % period(rows) + period(rows)) % period(rows);
    // A copy out of the page cache aligns at no cost.
    if (cache == Cache::kFill && weight.phase % unit() != 0) shift = round_down(shift, unit());
    std::byte* data = arena_.base() + begin + shift;
    const at::Tensor target = tensor_at(data, part.sizes(), weight.dtype, options_.device, nullptr);
    Copier::Ticket job = copier_.start(weight.name, part, target, cache);
    try {
      Slot& slot = arena_.add(rows, begin, begin + footprint(rows));
      slot.data = data;
      slot.filling = job;
      return slot;
    } catch (...) {
      copier_.cancel(job);
      throw;
    }
  }

  void evict(Slot& slot) {
    if (slot.filling) copier_.cancel(slot.filling);
    for (const auto& [stream, event] : slot.last_reads)
      event.block(copier_.stream(options_.device));
    if (!slot.used) counters_->bytes_wasted += bytes_of(slot.rows);
    arena_.remove(slot);
  }

  /// Follows the prediction, into the next pass too, for as long as there is spare room.
  void prefetch(Rows rows) noexcept {
    try {
      const Rows start = rows;
      for (int ahead = 0; ahead < kMostAhead && !waiting_; ++ahead) {
        const Rows* next = predictor_.next(rows);
        if (next == nullptr || *next == start) return;
        rows = *next;
        const auto spare = [&](const Slot& slot) { return is_spare(slot); };
        if (arena_.find(rows) == nullptr && !place({rows}, spare)) return;
        arena_.find(rows)->wanted_until = tick_ + kPatience;
      }
    } catch (const std::exception&) {
      // The op that needs the weight will meet the fault again, and report it.
      return;
    }
  }

  void await(const std::vector<Copier::Ticket>& jobs) {
    RECORD_FUNCTION("bigtorch::wait_for_weights", c10::ArrayRef<const c10::IValue>{});
    const auto start = std::chrono::steady_clock::now();
    bool stalled = false;
    for (const auto& job : jobs) stalled = copier_.wait(job) || stalled;
    if (stalled)
      counters_->stall_ns +=
          std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  }

  void let_go(Slot& slot) {
    const std::lock_guard lock(mutex_);
    --slot.held;
    if (options_.device.is_cpu()) return;
    clean_up([&] {
      const c10::Stream stream = current_stream(options_.device);
      slot.last_reads.try_emplace(stream, stream.device_type()).first->second.record(stream);
    });
  }

  void finish(const std::vector<Slot*>& slots) {
    if (slots.empty()) return;
    const std::lock_guard lock(mutex_);
    for (Slot* slot : slots) --slot->running;
    released_.notify_all();
    prefetch(last_used_[std::this_thread::get_id()]);
  }

  const std::vector<StreamedWeight> weights_;
  const Options options_;
  const std::shared_ptr<LiveCounters> counters_;
  std::mutex turn_;
  /// Guards all below but the copier.
  std::mutex mutex_;
  std::condition_variable released_;
  bool waiting_ = false;
  std::int64_t tick_ = 1;
  std::vector<bool> was_used_;
  std::unordered_map<std::thread::id, Rows> last_used_;
  Predictor predictor_;
  Arena arena_;
  /// Last, so that it stops before the arena and the sources go.
  Copier copier_;
};

}  // namespace bigtorch::detail
