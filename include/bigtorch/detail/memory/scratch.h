#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "bigtorch/detail/core/ledger.h"
#include "bigtorch/detail/core/storage.h"
#include "bigtorch/detail/plan/footprint.h"

namespace bigtorch::detail {

struct StreamedModel;

/// Memory that an op has while it runs: for decoded values, and for weights that do not fit the
/// window. All threads share the room that the budget leaves for it, and wait when that is in use.
class Scratch {
  struct Block {
    Lease lease;
    c10::Storage memory;
  };
  using Blocks = std::list<Block>;

 public:
  /// Gives its memory back when it ends.
  class Buffer {
   public:
    /// `bytes` must be within room(). A thread may have only one buffer of a Scratch at a time.
    Buffer(Scratch& scratch, c10::Device device, std::int64_t bytes)
        : scratch_(scratch), block_(scratch.take(device, bytes)) {}
    ~Buffer() { scratch_.give_back(block_); }
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;

    [[nodiscard]] const c10::Storage& memory() const { return block_.front().memory; }

   private:
    Scratch& scratch_;
    Blocks block_;
  };

  explicit Scratch(std::shared_ptr<Ledger> ledger) : ledger_(std::move(ledger)) {}

  [[nodiscard]] std::int64_t room(c10::Device device) {
    const std::lock_guard lock(mutex_);
    return room_[device];
  }

  /// Raises the budget, if it must, so that a buffer of this size can be had while that model
  /// lives.
  void make_room(const StreamedModel* model, c10::Device device, std::int64_t bytes) {
    const std::lock_guard lock(mutex_);
    std::int64_t& least = least_room_[device][model];
    least = std::max(least, bytes);
    raise_to_least(device);
  }

  /// The room that was made for the model goes at the next set_room().
  void forget(const StreamedModel* model) noexcept {
    const std::lock_guard lock(mutex_);
    for (auto& [device, models] : least_room_) models.erase(model);
  }

  /// No buffer may be in use, and the ledger must have just been given its budgets.
  void set_room(Placement device, std::int64_t bytes) {
    const std::lock_guard lock(mutex_);
    room_[device] = bytes;
    raise_to_least(device);
  }

  void drop_idle() noexcept {
    const std::lock_guard lock(mutex_);
    idle_.clear();
  }

 private:
  void raise_to_least(Placement device) {
    std::int64_t& room = room_[device];
    for (const auto& [model, least] : least_room_[device]) {
      if (least > room) ledger_->raise_budget(device, least - std::exchange(room, least));
    }
  }

  [[nodiscard]] Blocks take(c10::Device device, std::int64_t bytes) {
    // One op at a time looks for room, so that small ops cannot starve a large one.
    const std::lock_guard turn(turn_);
    std::unique_lock lock(mutex_);
    check_invariant(bytes <= room_[device], "scratch memory is asked for within its room");
    std::int64_t& in_use = in_use_[device];
    Blocks block;
    while (!take_idle(device, bytes, block)) {
      if (in_use + bytes <= room_[device]) {
        block.push_back({ledger_->lease(device, bytes), allocate(device, bytes)});
        break;
      }
      released_.wait(lock);
    }
    in_use += size_of(block.front().memory);
    return block;
  }

  /// If no idle block is large enough, they all give way to a larger one.
  bool take_idle(c10::Device device, std::int64_t bytes, Blocks& block) {
    while (device.is_cpu() && !idle_.empty() && size_of(idle_.back().memory) < bytes)
      idle_.pop_back();
    if (!device.is_cpu() || idle_.empty()) return false;
    block.splice(block.end(), idle_, std::prev(idle_.end()));
    return true;
  }

  /// RAM is kept for the next op, since malloc would keep it anyway, once for each thread. An
  /// accelerator's allocator does that itself, in the order of the stream.
  void give_back(Blocks& block) noexcept {
    const std::lock_guard lock(mutex_);
    const c10::Storage& memory = block.front().memory;
    in_use_[memory.device()] -= size_of(memory);
    const bool reusable = memory.device().is_cpu() && memory.use_count() == 1 &&
                          size_of(memory) <= 2 * kDecodedBlockBytes;
    reusable ? idle_.splice(idle_.end(), block) : block.clear();
    released_.notify_all();
  }

  const std::shared_ptr<Ledger> ledger_;
  std::mutex turn_;
  /// Guards all below.
  std::mutex mutex_;
  std::condition_variable released_;
  std::map<Placement, std::int64_t> room_;
  std::map<Placement, std::map<const StreamedModel*, std::int64_t>> least_room_;
  std::map<Placement, std::int64_t> in_use_;
  Blocks idle_;
};

}  // namespace bigtorch::detail
