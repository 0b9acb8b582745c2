#pragma once

#include <c10/util/hash.h>

#include <algorithm>
#include <cstdint>
#include <unordered_map>

namespace bigtorch::detail {

/// A range along the first dimension of a streamed weight.
struct Rows {
  int weight = -1;
  std::int64_t begin = 0;
  std::int64_t end = 0;

  bool operator==(const Rows&) const = default;
  struct Hash {
    std::size_t operator()(const Rows& rows) const {
      return c10::get_hash(rows.weight, rows.begin, rows.end);
    }
  };
};

/// Learns what is used after what. A prediction is only a hint: any order of use is correct.
class Predictor {
 public:
  /// A guess from registration order, to last until the first real observation.
  void presume(const Rows& from, const Rows& to) { links_[from] = {.next = to, .presumed = true}; }

  /// `by_chance` says that the step is likely to depend on the data, as the choice of an expert
  /// does.
  void observe(const Rows& from, const Rows& to, bool by_chance, bool was_prefetched) {
    if (links_.size() > kMostLinks) links_.clear();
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

  /// Null if there is no guess worth a read.
  [[nodiscard]] const Rows* next(const Rows& from) const {
    const auto link = links_.find(from);
    if (link == links_.end() || link->second.doubt > 0) return nullptr;
    return link->second.presumed && wrong_presumptions_ > 2 ? nullptr : &link->second.next;
  }

 private:
  static constexpr std::size_t kMostLinks = 1 << 20;
  static constexpr int kForgiven = 16;

  struct Link {
    Rows next{};
    /// Repeats still needed before the link is trusted.
    int doubt = 0;
    int changes = 0;
    bool presumed = false;
  };

  std::unordered_map<Rows, Link, Rows::Hash> links_;
  int wrong_presumptions_ = 0;
};

}  // namespace bigtorch::detail
