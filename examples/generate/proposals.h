#pragma once

// How many tokens a draft should propose. More proposals give more tokens for each read of the
// weights, but each costs a step of the draft and a row of arithmetic, and is less likely to count.

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <vector>

namespace generate {

inline constexpr std::int64_t kMostProposals = 31;

/// Picks the count that should give the most tokens a second, from what the last passes measured.
/// Old measurements fade, so a draft that has been given up is tried again now and then.
class ProposalPlanner {
 public:
  struct Pass {
    /// The proposals for each text.
    std::int64_t proposals = 0;
    /// The time that the draft took to get ready, if it had been resting.
    double wake_seconds = 0;
    double draft_seconds = 0;
    double model_seconds = 0;
    /// Over all texts, the proposals that were right, and the texts that had a wrong one.
    std::int64_t accepted = 0;
    std::int64_t rejected = 0;
  };

  void record(const Pass& pass) {
    accepted_ = accepted_ * kFading + static_cast<double>(pass.accepted);
    rejected_ = rejected_ * kFading + static_cast<double>(pass.rejected);
    rested_seconds_ = pass.proposals > 0 ? 0 : rested_seconds_ + pass.model_seconds;
    if (pass.wake_seconds > 0) wake_seconds_ = pass.wake_seconds;
    passes_.push_back(pass);
    if (passes_.size() > kPassesKept) passes_.pop_front();
  }

  /// For when the batch changes size, and with it the cost of a pass.
  void forget_times() { passes_.clear(); }

  [[nodiscard]] std::int64_t best_count() const {
    if (rested_seconds_ > 0 && rested_seconds_ < kRestPerWake * wake_seconds_) return 0;
    if (passes_.empty()) return kFirstCount;
    const std::map<std::int64_t, double> measured = model_seconds();
    const double each = seconds_per_proposal();
    // The chance that a proposal is right if those before it are, with a hopeful start.
    const double chance = (accepted_ + 0.7) / (accepted_ + rejected_ + 1);
    // A pass is at most twice as wide as one that has been timed.
    const std::int64_t most =
        std::clamp(2 * measured.rbegin()->first + 1, kFirstCount, kMostProposals);
    std::int64_t best = 0;
    double best_rate = 0;
    double tokens = 0;
    for (std::int64_t count = 0; count <= most; ++count) {
      tokens = 1 + chance * tokens;
      double rate = tokens / (estimate(measured, count) + each * static_cast<double>(count));
      if (count == 0) rate *= kLeastGain;
      if (rate > best_rate) std::tie(best, best_rate) = std::pair(count, rate);
    }
    return best;
  }

 private:
  static constexpr std::int64_t kFirstCount = 3;
  static constexpr std::size_t kPassesKept = 32;
  /// A draft must gain this much, since one that rests also leaves its memory to the model.
  static constexpr double kLeastGain = 1.1;
  /// A draft rests for this many times what it last took to wake.
  static constexpr double kRestPerWake = 50;
  static constexpr double kFading = 0.97;

  /// The median time of the model for each count that has been tried.
  [[nodiscard]] std::map<std::int64_t, double> model_seconds() const {
    std::map<std::int64_t, std::vector<double>> times;
    for (const Pass& pass : passes_) times[pass.proposals].push_back(pass.model_seconds);
    std::map<std::int64_t, double> medians;
    for (auto& [count, seconds] : times) {
      std::ranges::sort(seconds);
      medians[count] = seconds[(seconds.size() - 1) / 2];
    }
    return medians;
  }

  [[nodiscard]] double seconds_per_proposal() const {
    double seconds = 0;
    std::int64_t proposals = 0;
    for (const Pass& pass : passes_) {
      seconds += pass.draft_seconds;
      proposals += pass.proposals;
    }
    return seconds / static_cast<double>(std::max<std::int64_t>(proposals, 1));
  }

  /// The model's time for `count`, on the line through the two nearest counts that were measured.
  [[nodiscard]] static double estimate(const std::map<std::int64_t, double>& measured,
                                       std::int64_t count) {
    if (measured.size() == 1) return measured.begin()->second;
    auto high = measured.lower_bound(count);
    if (high == measured.begin()) ++high;
    if (high == measured.end()) --high;
    const auto low = std::prev(high);
    const auto [near, seconds] = count > high->first ? *high : *low;
    double slope = (high->second - low->second) / static_cast<double>(high->first - low->first);
    // Beyond the measurements, noise must not promise that a row is free or costs more than a pass.
    if (count < low->first || count > high->first)
      slope = std::clamp(slope, 0.0, seconds / static_cast<double>(near + 1));
    return seconds + slope * static_cast<double>(count - near);
  }

  std::deque<Pass> passes_;
  double accepted_ = 0;
  double rejected_ = 0;
  double rested_seconds_ = 0;
  double wake_seconds_ = 0;
};

}  // namespace generate
