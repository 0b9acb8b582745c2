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
  /// The last two uses. A backward pass meets the weights of a forward pass in reverse, so one use
  /// alone does not always tell the next.
  struct Position {
    WeightRows before{};
    WeightRows last{};
    bool operator==(const Position&) const = default;
  };

  /// Guesses that the weights of that device are used in the order of their registration, in a
  /// cycle that this thread is about to start, until it sees otherwise.
  void presume_order(const std::deque<StreamedWeight>& weights, c10::Device device) {
    wrong_presumptions_ = 0;
    positions_.erase(std::this_thread::get_id());
    links_.erase(Position());
    most_links_ += 4 * weights.size();
    WeightRows last;
    const StreamedWeight* previous = nullptr;
    for (const StreamedWeight& weight : weights) {
      if (weight.device != device) continue;
      const WeightRows rows = WeightRows::usual_of(weight);
      if (weight.cost.use == Use::kEveryPass) presume(std::exchange(last, rows), rows);
      if (previous != nullptr && weight.cost.expert >= 0 &&
          weight.cost.expert == previous->cost.expert)
        presume(WeightRows::usual_of(*previous), rows);
      previous = &weight;
    }
    if (const WeightRows* first = next({})) presume(last, *first);
  }

  /// Notes that this thread uses the rows now. `in_sequence` says that they are one of a weight's
  /// blocks, which come in a fixed order.
  void note_use(const WeightRows& rows, bool in_sequence, bool was_prefetched) {
    const WeightCost& cost = rows.weight->cost;
    const bool is_slice =
        !rows.is_whole() && rows != WeightRows::usual_of(*rows.weight) && !in_sequence;
    if (is_slice && cost.use == Use::kLookup) return;
    if (positions_.size() > kMostThreads) positions_.clear();
    Position& at = positions_[std::this_thread::get_id()];
    if (at.last == rows) return;
    const bool enters_expert = cost.expert >= 0 && (at.last.weight == nullptr ||
                                                    at.last.weight->cost.expert != cost.expert);
    const bool by_chance = is_slice || enters_expert;
    const bool has_changed = observe({{}, at.last}, rows, by_chance, was_prefetched);
    if (has_changed && !by_chance && at.before.weight != nullptr) observe(at, rows, false, true);
    at = {at.last, rows};
  }

  /// Where this thread is. Before its first use, the start of a pass follows that.
  [[nodiscard]] Position position() const {
    const auto at = positions_.find(std::this_thread::get_id());
    return at == positions_.end() ? Position() : at->second;
  }

  /// Null if there is no guess worth a read.
  [[nodiscard]] const WeightRows* next(const Position& at) const {
    auto link = links_.find({{}, at.last});
    if (link != links_.end() && link->second.doubt > 0) link = links_.find(at);
    if (link == links_.end() || link->second.doubt > 0) return nullptr;
    return link->second.presumed && wrong_presumptions_ > 2 ? nullptr : &link->second.next;
  }

  void forget(const StreamedModel* model) noexcept {
    const auto is_gone = [&](const WeightRows& rows) {
      return rows.weight != nullptr && rows.weight->model == model;
    };
    const auto is_in = [&](const Position& at) { return is_gone(at.before) || is_gone(at.last); };
    std::erase_if(links_,
                  [&](auto& link) { return is_in(link.first) || is_gone(link.second.next); });
    std::erase_if(positions_, [&](const auto& thread) { return is_in(thread.second); });
    most_links_ -= std::min(most_links_ - kSpareLinks, 4 * model->weights.size());
  }

 private:
  static constexpr std::size_t kMostThreads = 1024;
  static constexpr std::size_t kSpareLinks = 1 << 14;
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
    links_[{{}, from}] = {.next = to, .presumed = true};
  }

  /// `by_chance` says that the step is likely to depend on the data, as the choice of an expert
  /// does. Returns whether another step has lately followed `from`.
  bool observe(const Position& from, const WeightRows& to, bool by_chance, bool was_prefetched) {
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
    return link.changes > 0;
  }

  struct PositionHash {
    std::size_t operator()(const Position& at) const {
      return c10::hash_combine(WeightRows::Hash()(at.before), WeightRows::Hash()(at.last));
    }
  };

  /// Past this many it starts afresh, so that a walk over single rows takes 2 MB at most.
  std::size_t most_links_ = kSpareLinks;
  /// A key without `before` is for the last use alone.
  std::unordered_map<Position, Link, PositionHash> links_;
  std::unordered_map<std::thread::id, Position> positions_;
  int wrong_presumptions_ = 0;
};

}  // namespace bigtorch::detail
