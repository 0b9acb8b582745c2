#pragma once

#include <c10/core/Stream.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "simulator/simulator.h"

namespace simulator {

/// Runs its work in order, on its own thread. It lives as long as the process.
class Queue {
 public:
  Queue() {
    std::thread([this] { run(); }).detach();
  }

  /// Returns the position just after the work.
  std::uint64_t push(std::function<void()> work) {
    const std::lock_guard lock(mutex_);
    work_.push_back(std::move(work));
    changed_.notify_all();
    return done_ + work_.size();
  }

  void await(std::uint64_t position) {
    ++host_waits;
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return done_ >= position; });
  }

  void drain() {
    await(push([] {}));
  }

 private:
  [[noreturn]] void run() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return !work_.empty(); });
      std::function<void()> work = std::move(work_.front());
      lock.unlock();
      std::exchange(work, nullptr)();
      lock.lock();
      work_.pop_front();
      ++done_;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> work_;
  std::uint64_t done_ = 0;
};

/// As in CUDA, new streams come from a pool. Stream 0 is the default.
inline constexpr int kStreams = 5;

inline Queue& queue_of(int device, c10::StreamId stream) {
  static auto& queues = *new std::array<std::array<Queue, kStreams>, kDevices>;
  return queues.at(device).at(stream);
}

inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local std::array<c10::StreamId, kDevices> current_streams{};

inline Queue& current_queue(int device) { return queue_of(device, current_streams.at(device)); }

inline void drain_all() {
  for (int i = 0; i < kDevices * kStreams; ++i) queue_of(i / kStreams, i % kStreams).drain();
}

struct Event {
  Queue* queue;
  std::uint64_t position;

  static Event record(Queue& queue) {
    return {&queue, queue.push([] {})};
  }
  void await() const { queue->await(position); }
  void block(Queue& other) const {
    other.push([*this] { await(); });
  }
};

/// Whether a copy from this address may run after its call has returned.
bool is_pinned(const void* data);

void register_kernels();

}  // namespace simulator
