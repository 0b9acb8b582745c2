#pragma once

#include <algorithm>
#include <deque>
#include <thread>
#include <unordered_map>
#include <vector>

#include "bigtorch/detail/memory/streamed_weight.h"

namespace bigtorch::detail {

/// Learns which rows are used after which. A prediction is only a hint: any order of use is
/// correct. It is not thread-safe.
class Predictor {
 public:
  /// Guesses that weights are used in the order of their registration, in a cycle, until it sees
  /// otherwise.
  void presume_order(const std::deque<StreamedWeight>& weights) {
    most_links_ += 2 * weights.size();
    WeightRows last;
    const StreamedWeight* previous = nullptr;
    for (const StreamedWeight& weight : weights) {
      const WeightRows rows = WeightRows::all_of(weight);
      if (weight.cost.use == Use::kEveryPass) presume(std::exchange(last, rows), rows);
      if (previous != nullptr && weight.cost.expert >= 0 &&
          weight.cost.expert == previous->cost.expert)
        presume(WeightRows::all_of(*previous), rows);
      previous = &weight;
    }
    if (const WeightRows* first = next({})) presume(last, *first);
  }

  /// Notes that this thread uses the rows now. `in_sequence` says that they are one of a weight's
  /// blocks, which come in a fixed order.
  void note_use(const WeightRows& rows, bool in_sequence, bool was_prefetched) {
    const WeightCost& cost = rows.weight->cost;
    const bool is_slice = rows != WeightRows::all_of(*rows.weight) && !in_sequence;
    if (is_slice && cost.use == Use::kLookup) return;
    if (last_used_.size() > kMostThreads) last_used_.clear();
    WeightRows& last = last_used_[std::this_thread::get_id()];
    if (last == rows) return;
    const bool enters_expert =
        cost.expert >= 0 && (last.weight == nullptr || last.weight->cost.expert != cost.expert);
    observe(last, rows, is_slice || enters_expert, was_prefetched);
    last = rows;
  }

  /// What this thread used last. Before its first use, the start of a pass follows it.
  [[nodiscard]] WeightRows last_used() const {
    const auto last = last_used_.find(std::this_thread::get_id());
    return last == last_used_.end() ? WeightRows() : last->second;
  }

  /// Null if there is no guess worth a read.
  [[nodiscard]] const WeightRows* next(const WeightRows& from) const {
    const auto link = links_.find(from);
    if (link == links_.end() || link->second.doubt > 0) return nullptr;
    return link->second.presumed && wrong_presumptions_ > 2 ? nullptr : &link->second.next;
  }

 private:
  static constexpr std::size_t kMostThreads = 1024;
  /// After this many repeats, a link's earlier changes no longer count against it.
  static constexpr int kForgiven = 16;

  struct Link {
    WeightRows next{};
    /// Repeats still needed before the link is trusted.
    int doubt = 0;
    int changes = 0;
    bool presumed = false;
  };

  void presume(const WeightRows& from, WeightRows to) {
    links_[from] = {.next = to, .presumed = true};
  }

  /// `by_chance` says that the step is likely to depend on the data, as the choice of an expert
  /// does.
  void observe(const WeightRows& from, const WeightRows& to, bool by_chance, bool was_prefetched) {
    if (links_.size() > most_links_) links_.clear();
    const auto [position, is_new] = links_.try_emplace(from);
    Link& link = position->second;
    if (is_new || link.presumed) {
      if (link.presumed && !was_prefetched) ++wrong_presumptions_;
      link = {.next = to, .doubt = by_chance ? 2 : 0};
    } else if (link.next == to) {
      if (--link.doubt < -kForgiven) link = {.next = to};
    } else {
      // A step that keeps changing has to repeat ever more often to be trusted again.
      link.changes = std::min(link.changes + 1, 4);
      link.next = to;
      link.doubt = 2 * link.changes;
    }
  }

  /// Past this many it starts afresh, so that a walk over single rows takes 2 MB at most.
  std::size_t most_links_ = 1 << 14;
  std::unordered_map<WeightRows, Link, WeightRows::Hash> links_;
  std::unordered_map<std::thread::id, WeightRows> last_used_;
  int wrong_presumptions_ = 0;
};

}  // namespace bigtorch::detail
