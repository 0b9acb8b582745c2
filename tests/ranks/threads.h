#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "support/models.h"

namespace bigtorch {

/// An all-gather among threads. Unlike a real one, it throws if they give different sizes or if one
/// never comes.
class ThreadGather {
 public:
  explicit ThreadGather(int size) : given_(size) {}

  at::Tensor operator()(int rank, const at::Tensor& bytes) {
    const at::Tensor own = bytes.cpu();
    std::unique_lock lock(mutex_);
    given_[rank] = own;
    const std::int64_t round = rounds_;
    if (++arrived_ == given_.size()) {
      const auto same = [&](const at::Tensor& other) { return other.numel() == own.numel(); };
      all_ = std::ranges::all_of(given_, same) ? at::cat(given_) : at::Tensor();
      arrived_ = 0;
      ++rounds_;
      ended_.notify_all();
    }
    const bool came =
        ended_.wait_for(lock, std::chrono::seconds(60), [&] { return rounds_ > round; });
    EXPECT_TRUE(came && all_.defined()) << "an engine would hang or crash here";
    if (!came || !all_.defined()) throw std::logic_error("the ranks are out of step");
    return all_.clone();
  }

  [[nodiscard]] std::int64_t rounds() const { return rounds_; }

 private:
  std::mutex mutex_;
  std::condition_variable ended_;
  std::vector<at::Tensor> given_;
  at::Tensor all_;
  std::size_t arrived_ = 0;
  std::atomic<std::int64_t> rounds_ = 0;
};

/// Runs `work` for each of these ranks on a thread of its own, and closes them.
inline void run_on_ranks(const std::vector<Ranks>& all,
                         const std::function<void(const Ranks&)>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(all.size());
  for (const Ranks& ranks : all) {
    threads.emplace_back([&] {
      try {
        work(ranks);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << ranks.rank() << " of " << ranks.size() << ": " << error.what();
      }
      ranks.close();
    });
  }
}

/// Returns the number of all-gathers.
inline std::int64_t run_on_ranks(int size, const std::function<void(const Ranks&)>& work) {
  ThreadGather gather(size);
  std::vector<Ranks> all;
  all.reserve(size);
  for (int rank = 0; rank < size; ++rank)
    all.emplace_back(rank, size,
                     [&, rank](const at::Tensor& bytes) { return gather(rank, bytes); });
  run_on_ranks(all, work);
  return gather.rounds();
}

/// One rank's copy of a saved model.
template <class Model>
struct OnRank {
  OnRank(const Saved<Model>& saved, const Ranks& ranks, LoadOptions options)
      : model(saved.empty()) {
    options.ranks = ranks;
    report = load_checkpoint_and_dispatch(*model, saved.folder, options);
  }

  Model model;
  LoadReport report;
};

}  // namespace bigtorch
