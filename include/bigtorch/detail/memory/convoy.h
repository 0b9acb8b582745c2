#pragma once

// Note [Convoy]
// Threads that run one streamed model ask for the same weights in the same order, so one read can
// serve them all if they ask at the same time. They therefore travel as a convoy, which moves to
// the next weight once each of its riders has asked for the last. A thread that is elsewhere in the
// pass waits until the convoy comes by. Nobody announces the end of a pass, so every wait has a
// time limit, and a thread that is not waited for only reads for itself.

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "bigtorch/detail/memory/streamed_weight.h"

namespace bigtorch::detail {

/// Keeps the threads that run one model in step. Any thread may call it.
class Convoy {
 public:
  /// Waits for the right time to ask for these rows, and then calls `ask(riders)` with the number
  /// of threads that will ask for them together.
  template <class Ask>
  void travel(const WeightRows& rows, const Ask& ask) {
    std::unique_lock lock(mutex_);
    Rider& me = rider(rows);
    board(me, rows, lock);
    const std::int64_t step = step_;
    const int riders = me.is_aboard ? count([](const Rider& other) { return other.is_aboard; }) : 1;
    lock.unlock();
    ask(riders);
    lock.lock();
    rider(rows).step = step;
    if (riders > 1) moved_.notify_all();
  }

 private:
  static constexpr std::size_t kMostThreads = 256;
  /// So many steps are never worth splitting the convoy for.
  static constexpr std::int64_t kFewSteps = 8;

  struct Rider {
    /// What it asked for first, which is taken for the start of its passes.
    WeightRows first{};
    bool is_aboard = false;
    /// The last step of the convoy that it has taken.
    std::int64_t step = 0;
    /// Set while it waits for the convoy to come by.
    WeightRows waits_for{};
    bool is_waiting = false;
    /// The steps that it has spent waiting, less those that it has taken since.
    std::int64_t debt = 0;
  };

  Rider& rider(const WeightRows& rows) {
    const auto id = std::this_thread::get_id();
    if (riders_.size() >= kMostThreads && !riders_.contains(id)) {
      std::erase_if(riders_, [](const auto& other) {
        return !other.second.is_aboard && !other.second.is_waiting;
      });
    }
    return riders_.try_emplace(id, Rider{rows}).first->second;
  }

  template <class Test>
  [[nodiscard]] int count(const Test& test) const {
    return static_cast<int>(
        std::ranges::count_if(riders_, [&](auto& r) { return test(r.second); }));
  }

  void board(Rider& me, const WeightRows& rows, std::unique_lock<std::mutex>& lock) {
    me.debt = std::max<std::int64_t>(me.debt - 1, 0);
    // Threads that merely take turns, a whole pass each, have nothing to wait for.
    overlapping_ = overlapping_ || (!me.is_aboard && rows != me.first);
    if (me.is_aboard && me.step == step_ && await_others(me, lock)) return advance(rows);
    if (rows == at_ && me.step < step_ && (overlapping_ || me.is_aboard)) {
      me.is_aboard = overlapping_ = true;
      return;
    }
    if (std::exchange(me.is_aboard, false)) moved_.notify_all();
    if (overlapping_ && !has_just_passed(rows) && !has_stopped()) {
      if (me.debt > length() / 2 + kFewSteps) return;
      await_convoy(me, rows, lock);
      if (me.is_aboard || !has_stopped()) return;
    }
    overlapping_ = overlapping_ && !has_stopped();
    take_over(me, rows);
  }

  /// Returns false if another rider has moved the convoy meanwhile.
  bool await_others(Rider& me, std::unique_lock<std::mutex>& lock) {
    const auto lags = [&](const Rider& other) { return other.is_aboard && other.step < step_; };
    const std::int64_t step = step_;
    const auto may_go = [&] { return step_ != step || count(lags) == 0; };
    me.is_waiting = true;
    if (!may_go() && !moved_.wait_for(lock, patience(), may_go)) {
      for (auto& [id, other] : riders_) other.is_aboard = other.is_aboard && !lags(other);
    }
    me.is_waiting = false;
    return step_ == step;
  }

  /// Returns once it is aboard, the convoy has stopped, or a whole pass has gone by without it.
  void await_convoy(Rider& me, const WeightRows& rows, std::unique_lock<std::mutex>& lock) {
    const std::int64_t began = step_;
    me.waits_for = rows;
    me.is_waiting = true;
    while (!me.is_aboard && !has_stopped() && step_ - began <= length() + kFewSteps)
      moved_.wait_for(lock, patience() / 4);
    me.waits_for = {};
    me.is_waiting = false;
    me.debt += step_ - began;
  }

  /// The convoy starts again from here, and picks the others up on its way.
  void take_over(Rider& me, const WeightRows& rows) {
    for (auto& [id, other] : riders_) other.is_aboard = false;
    me.is_aboard = true;
    taken_over_at_ = step_;
    moved_at_ = Clock::now() - step_time_;
    advance(rows);
  }

  void advance(const WeightRows& rows) {
    const auto now = Clock::now();
    step_time_ += (std::min(now - std::exchange(moved_at_, now), patience() / 4) - step_time_) / 16;
    last_step_[at_ = rows] = ++step_;
    for (auto& [id, other] : riders_) other.is_aboard = other.is_aboard || other.waits_for == rows;
    if (riders_.size() > 1) moved_.notify_all();
  }

  [[nodiscard]] bool has_just_passed(const WeightRows& rows) const {
    const auto passed = last_step_.find(rows);
    return passed != last_step_.end() && passed->second > taken_over_at_ &&
           step_ - passed->second < std::max(length() / 8, kFewSteps / 2);
  }

  [[nodiscard]] bool has_stopped() const {
    if (count([](const Rider& r) { return r.is_aboard && r.is_waiting; }) > 0) return false;
    return count([](const Rider& r) { return r.is_aboard; }) == 0 ||
           Clock::now() - moved_at_ > patience();
  }

  /// No pass has more steps than this.
  [[nodiscard]] std::int64_t length() const { return std::ssize(last_step_); }

  /// The least is a few of the scheduler's time slices.
  [[nodiscard]] Clock::duration patience() const {
    using namespace std::chrono_literals;
    return std::clamp<Clock::duration>(16 * step_time_, 30ms, 1s);
  }

  /// Guards all below.
  std::mutex mutex_;
  std::condition_variable moved_;
  std::unordered_map<std::thread::id, Rider> riders_;
  bool overlapping_ = false;
  /// The rows of the present step, its number, and when it began.
  WeightRows at_;
  std::int64_t step_ = 0;
  Clock::time_point moved_at_;
  Clock::duration step_time_{};
  std::int64_t taken_over_at_ = 0;
  std::unordered_map<WeightRows, std::int64_t, WeightRows::Hash> last_step_;
};

}  // namespace bigtorch::detail
