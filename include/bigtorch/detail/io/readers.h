#pragma once

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>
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

/// The threads that fill tensors in the background, several chunks at once. Copies to an
/// accelerator go on one side stream for each device. Any thread may call it, in a forked child
/// too: see Note [Fork and exit].
class Readers {
 public:
  class Job;
  using Ticket = std::shared_ptr<Job>;

  struct JobOptions {
    Cache cache = Cache::kBypass;
    /// If given, it grows by the bytes read. It must outlive the job.
    std::atomic<std::int64_t>* bytes_read = nullptr;
    /// Cancelled jobs that may still be writing where this one will.
    std::vector<Ticket> after{};
  };

  /// The filling of some tensors on one device. The readers' mutex guards it.
  class Job {
    friend class Readers;
    std::string name_;
    JobOptions options_;
    std::vector<Chunk> chunks_;
    std::optional<c10::Stream> stream_;
    std::optional<Event> arrived_;
    std::size_t next_ = 0;
    int running_ = 0;
    std::exception_ptr error_;
    [[nodiscard]] bool has_chunks_left() const { return next_ < chunks_.size(); }
    [[nodiscard]] bool is_finished() const { return !has_chunks_left() && running_ == 0; }
  };

  /// Each thread leases a staging buffer of that size from the ledger, once it needs one.
  explicit Readers(std::shared_ptr<Ledger> ledger = std::make_shared<Ledger>(),
                   std::int64_t staging_bytes = kChunkBytes)
      : ledger_(std::move(ledger)), staging_bytes_(staging_bytes) {}
  Readers(const Readers&) = delete;
  Readers& operator=(const Readers&) = delete;

  /// Drops the jobs not yet begun. Afterwards nothing touches a target, on any device.
  ~Readers() {
    {
      const std::lock_guard lock(mutex_);
      forget_threads_of_parent();
      stopping_ = true;
    }
    ++wake_ups_;
    wake_ups_.notify_all();
    for (auto& thread : threads_) thread.join();
    clean_up([&] { synchronize(); });
  }

  [[nodiscard]] Ledger& ledger() const { return *ledger_; }

  /// No job may be unfinished, and none may start meanwhile.
  void set_staging_bytes(std::int64_t bytes) {
    const std::lock_guard lock(mutex_);
    staging_bytes_ = bytes;
    for (Staging& staging : staging_) staging.reset(bytes);
  }

  /// `name` is the tensor that errors blame.
  [[nodiscard]] Ticket start(const std::string& name, c10::ArrayRef<Transfer> transfers,
                             JobOptions options) {
    auto job = std::make_shared<Job>();
    job->name_ = name;
    job->options_ = std::move(options);
    std::size_t bytes = 0;
    for (const Transfer& transfer : transfers) {
      // Memory on an accelerator is only valid on the caller's stream.
      if (transfer.starts_on_accelerator()) {
        transfer_now(transfer, name);
        continue;
      }
      add_chunks(transfer, staging_bytes_, job->chunks_);
      bytes += transfer.target.nbytes();
    }
    if (job->chunks_.empty()) return job;
    const Chunk& first = job->chunks_[0];
    if (!first.target.is_cpu()) job->stream_ = stream(first.target.device());
    const std::lock_guard lock(mutex_);
    // Waking a thread takes longer than a small read, which wait() can do.
    if (bytes > 4 * kPage || !first.is_verbatim()) wake_threads(job->chunks_.size());
    queue_.push_back(job);
    return job;
  }

  /// Returns once the targets are filled or, on an accelerator, once the current stream will wait
  /// for that. Rethrows the job's error. Returns whether it had to wait.
  bool wait(const Ticket& job) {
    std::unique_lock lock(mutex_);
    forget_threads_of_parent();
    const bool late = !job->is_finished();
    if (job->has_chunks_left()) {
      lock.unlock();
      help_with(job);
      lock.lock();
    }
    finished_.wait(lock, [&] { return job->is_finished(); });
    drop_started_jobs();
    lock.unlock();
    // The caller may free the targets next.
    if (job->error_ && job->stream_) Event(*job->stream_).synchronize();
    if (job->error_) std::rethrow_exception(job->error_);
    if (job->arrived_) job->arrived_->block(current_stream(job->stream_->device()));
    return late;
  }

  /// Starts no more chunks of the job, and does not wait for those that are running. Returns
  /// whether there are none, so that it writes nothing more but for copies on the side stream.
  bool cancel(const Ticket& job) {
    const std::lock_guard lock(mutex_);
    job->next_ = job->chunks_.size();
    drop_started_jobs();
    return job->is_finished();
  }

  /// Cancels the jobs, and returns once nothing touches their targets, on any device.
  void abandon(c10::ArrayRef<Ticket> jobs) noexcept {
    {
      std::unique_lock lock(mutex_);
      for (const Ticket& job : jobs) job->next_ = job->chunks_.size();
      for (const Ticket& job : jobs) finished_.wait(lock, [&] { return job->is_finished(); });
      drop_started_jobs();
    }
    clean_up([&] { synchronize(); });
  }

  [[nodiscard]] bool has_failed(const Ticket& job) {
    const std::lock_guard lock(mutex_);
    return job->error_ != nullptr;
  }

  /// Makes later copies wait for what the current stream holds now. Memory fresh from torch's
  /// allocator may still be in use there.
  void follow_current_stream(c10::Device device) {
    Event(current_stream(device)).block(stream(device));
  }

  [[nodiscard]] c10::Stream stream(c10::Device device) {
    const std::lock_guard lock(mutex_);
    if (!streams_.contains(device)) streams_.emplace(device, side_stream(device));
    return streams_.at(device);
  }

 private:
  void synchronize() {
    const std::lock_guard lock(mutex_);
    for (const auto& [device, stream] : streams_) Event(stream).synchronize();
  }

  /// The caller would only wait, so it reads what needs no staging, and has the rest go first.
  void help_with(const Ticket& job) {
    const BackgroundWork scope;
    std::unique_lock lock(mutex_);
    Staging none(ledger_, 0);
    while (job->has_chunks_left() && job->chunks_[job->next_].is_verbatim())
      run_chunk(*job, none, lock);
    if (!job->has_chunks_left()) return;
    queue_.push_front(job);
    wake_threads(job->chunks_.size());
  }

  /// A forked child has the handles, but not the threads, so it can neither join nor detach them.
  void forget_threads_of_parent() {
    if (std::exchange(forks_, fork_count()) == fork_count()) return;
    for (auto& thread : threads_) std::construct_at(&thread);
    threads_.clear();
    std::construct_at(&finished_);
  }

  void wake_threads(std::size_t chunks) {
    forget_threads_of_parent();
    try {
      for (std::size_t i = 0; i < chunks && std::ssize(threads_) < kReaders; ++i) {
        if (staging_.size() == threads_.size()) staging_.emplace_back(ledger_, staging_bytes_);
        threads_.emplace_back([this, &staging = staging_[threads_.size()]] { serve(staging); });
      }
    } catch (const std::system_error& error) {
      if (threads_.empty()) fail("cannot start a thread to read weights: ", error.what());
    }
    ++wake_ups_;
    chunks > 1 ? wake_ups_.notify_all() : wake_ups_.notify_one();
  }

  void drop_started_jobs() {
    while (!queue_.empty() && !queue_.front()->has_chunks_left()) queue_.pop_front();
  }

  /// An idle thread sleeps on an atomic, so that it holds nothing that a forked child would need.
  void serve(Staging& staging) {
    join_torch();
    while (true) {
      const int seen = wake_ups_;
      {
        const BackgroundWork scope;
        std::unique_lock lock(mutex_);
        drop_started_jobs();
        if (stopping_) return;
        if (!queue_.empty()) {
          const Ticket job = queue_.front();
          run_chunk(*job, staging, lock);
          continue;
        }
      }
      wake_ups_.wait(seen);
    }
  }

  /// LibTorch sets a thread up at its first op. After a fork that rebuilds a shared thread pool,
  /// with no lock, so our threads take turns.
  static void join_torch() {
    static std::mutex turn;
    clean_up([] {
      const std::lock_guard lock(turn);
      at::internal::lazy_init_num_threads();
    });
  }

  void run_chunk(Job& job, Staging& staging, std::unique_lock<std::mutex>& lock) {
    const Chunk& chunk = job.chunks_[job.next_++];
    ++job.running_;
    auto& after = job.options_.after;
    finished_.wait(lock, [&] {
      std::erase_if(after, [](const Ticket& other) { return other->is_finished(); });
      return after.empty();
    });
    lock.unlock();
    std::exception_ptr error = attempt([&] {
      const c10::InferenceMode no_autograd;
      // Only our own threads run chunks for an accelerator.
      if (job.stream_) set_current_device(job.stream_->device());
      chunk.run(job.name_, job.options_.cache, staging, job.stream_);
      if (job.options_.bytes_read != nullptr) *job.options_.bytes_read += chunk.span();
    });
    lock.lock();
    --job.running_;
    if (!error && job.is_finished() && job.stream_)
      error = attempt([&] { job.arrived_.emplace(*job.stream_); });
    if (error) {
      job.error_ = error;
      job.next_ = job.chunks_.size();
    }
    if (job.is_finished()) finished_.notify_all();
  }

  template <class Work>
  static std::exception_ptr attempt(const Work& work) {
    try {
      if (is_exiting()) fail("the process is exiting");
      work();
      return nullptr;
    } catch (...) {
      return std::current_exception();
    }
  }

  const std::shared_ptr<Ledger> ledger_;
  std::int64_t staging_bytes_;
  std::atomic<int> wake_ups_ = 0;
  /// Guards all below.
  std::mutex mutex_;
  std::condition_variable finished_;
  std::deque<Ticket> queue_;
  std::unordered_map<c10::Device, c10::Stream> streams_;
  std::deque<Staging> staging_;
  std::vector<std::thread> threads_;
  int forks_ = fork_count();
  bool stopping_ = false;
};

}  // namespace bigtorch::detail
