#pragma once

#include <c10/core/Event.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "bigtorch/detail/io/chunk.h"

namespace bigtorch::detail {

/// Fills tensors in the background, several chunks at once. Copies to an accelerator go through
/// pinned staging, on one side stream for each device. Any thread may call it.
class Copier {
 public:
  /// The filling of one tensor. Guarded by the copier's mutex.
  class Job {
    friend class Copier;
    std::string name_;
    std::vector<Chunk> chunks_;
    Cache cache_ = Cache::kBypass;
    std::optional<c10::Stream> stream_;
    std::optional<c10::Event> arrived_;
    std::size_t next_ = 0;
    int running_ = 0;
    std::exception_ptr error_;
    [[nodiscard]] bool finished() const { return next_ == chunks_.size() && running_ == 0; }
  };
  using Ticket = std::shared_ptr<Job>;
  using OnRead = std::function<void(std::int64_t bytes)>;

  explicit Copier(std::int64_t staging_bytes, OnRead on_read = {})
      : staging_bytes_(staging_bytes), on_read_(std::move(on_read)) {}
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;

  /// Drops the jobs not yet begun. Afterwards nothing touches a target, on any device.
  ~Copier() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    work_.notify_all();
    for (auto& thread : threads_) thread.join();
    clean_up([&] {
      for (const auto& [device, stream] : streams_) stream.synchronize();
    });
  }

  [[nodiscard]] Ticket start(std::string name, const LazyTensor& source, const at::Tensor& target,
                             Cache cache = Cache::kBypass) {
    auto job = std::make_shared<Job>();
    job->name_ = std::move(name);
    job->chunks_ = chunks_of(source, target, staging_bytes_);
    job->cache_ = cache;
    if (job->chunks_.empty()) return job;
    if (const at::Tensor& memory = job->chunks_[0].piece.memory;
        memory.defined() && !memory.is_cpu()) {
      // Such a source is only valid on the caller's stream.
      check_cast(memory, target.scalar_type(), job->name_);
      Staging unused(0);
      for (const Chunk& chunk : std::exchange(job->chunks_, {}))
        chunk.run(job->name_, cache, unused, {});
      return job;
    }
    if (!target.is_cpu()) job->stream_ = stream(target.device());
    // Waking a thread takes longer than a small read, which wait() can do.
    const bool worth_a_thread = target.nbytes() > 4 * kPage || !job->chunks_[0].is_verbatim();
    const std::lock_guard lock(mutex_);
    queue_.push_back(job);
    if (worth_a_thread) wake_readers(job->chunks_.size());
    return job;
  }

  /// Returns once the target is filled or, on an accelerator, once the current stream will wait for
  /// that. Rethrows the job's error. Returns whether it had to wait.
  bool wait(const Ticket& job) {
    std::unique_lock lock(mutex_);
    const bool late = !job->finished();
    if (late) {
      Staging unused(0);
      while (job->next_ < job->chunks_.size() && job->chunks_[job->next_].is_verbatim()) {
        run_chunk(*job, unused, lock);
      }
      if (job->next_ < job->chunks_.size()) {
        queue_.push_front(job);
        wake_readers(job->chunks_.size());
      }
      done_.wait(lock, [&] { return job->finished(); });
    }
    drop_finished();
    if (job->error_) std::rethrow_exception(job->error_);
    if (job->arrived_) job->arrived_->block(current_stream(job->stream_->device()));
    return late;
  }

  /// Afterwards the job writes nothing more, but for copies already on the side stream.
  void cancel(const Ticket& job) {
    std::unique_lock lock(mutex_);
    job->next_ = job->chunks_.size();
    done_.wait(lock, [&] { return job->finished(); });
    drop_finished();
  }

  [[nodiscard]] bool has_failed(const Ticket& job) {
    const std::lock_guard lock(mutex_);
    return job->error_ != nullptr;
  }

  /// Makes later copies wait for what the current stream holds now. Memory fresh from torch's
  /// allocator may still be in use there.
  void follow_current_stream(c10::Device device) {
    c10::Event event(device.type());
    event.record(current_stream(device));
    event.block(stream(device));
  }

  [[nodiscard]] c10::Stream stream(c10::Device device) {
    const std::lock_guard lock(mutex_);
    if (!streams_.contains(device)) streams_.emplace(device, side_stream(device));
    return streams_.at(device);
  }

 private:
  void wake_readers(std::size_t chunks) {
    for (std::size_t i = 0; i < chunks && std::ssize(threads_) < kReaders; ++i)
      threads_.emplace_back([this] { read_loop(); });
    if (chunks > 1) return work_.notify_all();
    work_.notify_one();
  }

  void drop_finished() {
    while (!queue_.empty() && queue_.front()->next_ == queue_.front()->chunks_.size()) {
      queue_.pop_front();
    }
  }

  void read_loop() {
    Staging staging(staging_bytes_);
    std::unique_lock lock(mutex_);
    while (true) {
      work_.wait(lock, [&] {
        drop_finished();
        return stopping_ || !queue_.empty();
      });
      if (stopping_) return;
      const Ticket job = queue_.front();
      run_chunk(*job, staging, lock);
    }
  }

  void run_chunk(Job& job, Staging& staging, std::unique_lock<std::mutex>& lock) {
    const Chunk& chunk = job.chunks_[job.next_++];
    ++job.running_;
    lock.unlock();
    std::exception_ptr error = attempt([&] {
      const c10::InferenceMode no_autograd;
      // Only the readers run chunks for an accelerator.
      if (job.stream_) set_current_device(job.stream_->device());
      chunk.run(job.name_, job.cache_, staging, job.stream_);
      if (on_read_) on_read_(chunk.span());
    });
    lock.lock();
    --job.running_;
    if (!error && job.finished() && job.stream_) {
      error =
          attempt([&] { job.arrived_.emplace(job.stream_->device_type()).record(*job.stream_); });
    }
    if (error) {
      job.error_ = error;
      job.next_ = job.chunks_.size();
    }
    if (job.finished()) done_.notify_all();
  }

  template <class Work>
  static std::exception_ptr attempt(const Work& work) {
    try {
      if (!run_unless_exiting(std::cref(work))) fail("the process is exiting");
      return nullptr;
    } catch (...) {
      return std::current_exception();
    }
  }

  std::int64_t staging_bytes_;
  OnRead on_read_;
  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable done_;
  std::deque<Ticket> queue_;
  std::unordered_map<c10::Device, c10::Stream> streams_;
  std::vector<std::thread> threads_;
  bool stopping_ = false;
};

}  // namespace bigtorch::detail
