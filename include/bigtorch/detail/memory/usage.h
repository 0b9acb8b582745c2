#pragma once

// Note [What stays resident]
// Each range of rows that ops ask for has a count of its uses, which fades. Whenever some range is
// read for the second time, a pass has gone by, and all are ranked: the most used get the room, and
// equals share it evenly along their order of use. A range that is resident counts half as much
// again, so a cycle keeps the set that it has: see Note [Resident set]. A model that stood still
// while another made a whole pass is idle, and counts for nothing. The ranking itself moves no
// bytes. A range that it wants stays when it is next read, and only then do others make room.

#include <algorithm>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "bigtorch/detail/memory/streamed_weight.h"
#include "bigtorch/detail/plan/spread.h"

namespace bigtorch::detail {

/// Decides which rows deserve one device's memory. It holds none itself, and is not thread-safe.
class Usage {
 public:
  using Ranges = std::vector<WeightRows>;

  explicit Usage(c10::Device device) : device_(device) {}

  /// `share` is the part of these rows that the op took. It is 0 for a use that cost nothing.
  void note_use(const WeightRows& rows, double share) {
    Range& range = ranges_[rows];
    range.uses += share;
    range.last_use = ++clock_;
    range.rankings_unused = 0;
    idle_.erase(rows.weight->model);
  }

  /// Notes a use for which the rows had to be read. Returns the resident ranges that should make
  /// room for them, or nothing if they should not stay. `may_drop(rows)` can spare a range.
  template <class Test>
  [[nodiscard]] std::optional<Ranges> note_read(const WeightRows& rows, double share,
                                                std::int64_t capacity, std::int64_t free,
                                                const Test& may_drop) {
    const std::int64_t bytes = rows.resident_bytes(device_);
    if (bytes > capacity) return std::nullopt;
    if (ranges_.size() > most_ranges_) forget_unless([](const Range& r) { return r.is_resident; });
    Range& range = ranges_[rows];
    const StreamedModel* model = rows.weight->model;
    idle_.erase(model);
    // A tied table is looked up and then multiplied by in one pass, which is not a repeat.
    const bool is_lookup = share < 1;
    std::int64_t& last_read = is_lookup ? range.last_lookup : range.last_read;
    if (last_read > ranked_at_) {
      if (has_made_pass(model, last_read, is_lookup)) find_idle_since(last_read);
      rank(model, capacity);
    }
    // Room that goes to whatever comes first is not evenly spread, so a model that does not fit
    // gets none before its first ranking.
    const bool is_new = range.verdict == Verdict::kNew;
    const bool may_stay = is_new
                              ? model == ranked_for_ || (model->bytes <= capacity && bytes <= free)
                              : range.verdict == Verdict::kWanted;
    const double limit = worth(rows, range);
    note_use(rows, share);
    last_read = clock_;
    if (!may_stay) return std::nullopt;
    prefer_victim_of_size(bytes, limit);
    return find_victims(bytes - free, limit, may_drop);
  }

  void set_resident(const WeightRows& rows, bool is_resident) {
    ranges_[rows].is_resident = is_resident;
  }

  /// These rows do not fit the window, so each read of them displaces others.
  void note_outsize(const WeightRows& rows) { ranges_[rows].is_outsize = true; }

  /// The resident ranges that do not deserve a place in `room` bytes.
  template <class Test>
  [[nodiscard]] Ranges beyond(std::int64_t room, const Test& may_drop) {
    std::vector<Ranked> ranked = sorted();
    std::erase_if(ranked,
                  [&](const Ranked& r) { return !r.range->is_resident || !may_drop(r.rows); });
    Ranges result;
    for (const Ranked& left : fill(ranked, room)) result.push_back(left.rows);
    return result;
  }

  /// Decides anew which ranges are wanted in that many bytes.
  void choose(std::int64_t capacity) {
    const std::vector<Ranked> ranked = sorted();
    for (const Ranked& each : ranked) each.range->verdict = Verdict::kWanted;
    const std::vector<Ranked> unwanted = fill(ranked, capacity);
    for (const Ranked& each : unwanted) each.range->verdict = Verdict::kUnwanted;
    // An idle model's remainder goes last, since that is evenly spread.
    victims_.clear();
    const auto add_victims = [&](const std::vector<Ranked>& from, bool idle, Verdict verdict) {
      for (const Ranked& each : from) {
        if (each.range->is_resident && (each.worth == 0) == idle && each.range->verdict == verdict)
          victims_.push_back(each.rows);
      }
    };
    add_victims(unwanted, /*idle=*/false, Verdict::kUnwanted);
    add_victims(ranked, /*idle=*/true, Verdict::kWanted);
    add_victims(unwanted, /*idle=*/true, Verdict::kUnwanted);
  }

  void forget(const StreamedModel* model) noexcept {
    std::erase_if(ranges_, [&](const auto& entry) { return entry.first.weight->model == model; });
    std::erase_if(victims_, [&](const WeightRows& rows) { return rows.weight->model == model; });
    idle_.erase(model);
    if (ranked_for_ == model) ranked_for_ = nullptr;
  }

 private:
  /// What is left of a count after each ranking, and the most that is.
  static constexpr double kFade = 0.95;
  static constexpr double kMostUses = 64;
  /// A range that has missed this many of the uses that its count promised is no longer in use.
  static constexpr double kMostMissed = 4;
  static constexpr std::size_t kSpareRanges = 1 << 14;

  enum class Verdict : std::uint8_t { kNew, kWanted, kUnwanted };

  struct Range {
    double uses = 0;
    std::int64_t last_use = 0;
    /// When all of it was last read, and when only some rows of it were.
    std::int64_t last_read = 0;
    std::int64_t last_lookup = 0;
    int rankings_unused = 0;
    bool is_resident = false;
    bool is_outsize = false;
    Verdict verdict = Verdict::kNew;
  };

  struct Ranked {
    WeightRows rows;
    Range* range;
    std::int64_t bytes;
    double worth;
  };

  /// Even rows with hardly a use, such as a table's, are worth more than an idle model's.
  [[nodiscard]] double worth(const WeightRows& rows, const Range& range) const {
    if (idle_.contains(rows.weight->model)) return 0;
    const double uses = range.is_outsize ? 2 * range.uses : range.uses;
    return range.is_resident ? 1.5 * uses + 0.5 : std::max(uses, 0.2);
  }

  [[nodiscard]] std::vector<Ranked> sorted() {
    std::vector<Ranked> ranked;
    for (auto& [rows, range] : ranges_)
      ranked.push_back({rows, &range, rows.resident_bytes(device_), worth(rows, range)});
    std::ranges::sort(ranked, std::greater(), &Ranked::worth);
    return ranked;
  }

  /// Fills the room from the top of the ranking, and returns what is left, still in ranks.
  [[nodiscard]] static std::vector<Ranked> fill(const std::vector<Ranked>& ranked,
                                                std::int64_t room) {
    std::vector<Ranked> left;
    for (auto first = ranked.begin(); first != ranked.end();) {
      const auto end = std::find_if(first, ranked.end(),
                                    [&](const Ranked& r) { return r.worth < 0.85 * first->worth; });
      std::vector<Ranked> equals(std::exchange(first, end), end);
      std::ranges::sort(equals, {}, [](const Ranked& r) {
        return std::tuple(r.range->last_use, r.rows.weight->cost.node, r.rows.rows.begin);
      });
      std::vector<Ranked> taken;
      move_evenly(equals, taken, room, [](const Ranked&) { return true; });
      left.insert(left.end(), equals.begin(), equals.end());
    }
    return left;
  }

  void find_idle_since(std::int64_t since) {
    std::unordered_set<const StreamedModel*> busy;
    for (const auto& [rows, range] : ranges_)
      (range.last_use >= since ? busy : idle_).insert(rows.weight->model);
    std::erase_if(idle_, [&](const StreamedModel* other) { return busy.contains(other); });
  }

  /// `model` is the one whose read caused this.
  void rank(const StreamedModel* model, std::int64_t capacity) {
    for (auto& [rows, range] : ranges_) {
      const double missed = range.uses * (1 - kFade) * range.rankings_unused++;
      const bool unused = missed >= kMostMissed || idle_.contains(rows.weight->model);
      range.uses = unused ? 0 : std::min(range.uses * kFade, kMostUses);
    }
    forget_unless(
        [](const Range& r) { return r.is_resident || r.uses > 0.01 || r.rankings_unused < 3; });
    ranked_at_ = ++clock_;
    ranked_for_ = model;
    choose(capacity);
  }

  /// A weight that is used twice in one pass, such as a shared layer, also causes a ranking. A
  /// decoder's pass takes only some of a model's weights, but an encoder and a decoder also look up
  /// one table, so after a lookup nearly all must have been used.
  [[nodiscard]] bool has_made_pass(const StreamedModel* model, std::int64_t since,
                                   bool after_lookup) const {
    std::int64_t known = 0;
    std::int64_t used = 0;
    for (const auto& [rows, range] : ranges_) {
      if (rows.weight->model != model || rows.weight->cost.use != Use::kEveryPass) continue;
      known += range.uses > 0 ? 1 : 0;
      used += range.last_use >= since ? 1 : 0;
    }
    return after_lookup ? 10 * used >= 9 * known : 4 * used >= known;
  }

  template <class Test>
  void forget_unless(const Test& keeps) {
    std::erase_if(ranges_, [&](const auto& entry) { return !keeps(entry.second); });
    most_ranges_ = 2 * ranges_.size() + kSpareRanges;
  }

  /// Such a victim can hand its memory over as it is.
  void prefer_victim_of_size(std::int64_t bytes, double limit) {
    constexpr std::ptrdiff_t kReach = 16;
    const auto end = victims_.rbegin() + std::min(kReach, std::ssize(victims_));
    const auto match = std::find_if(victims_.rbegin(), end, [&](const WeightRows& rows) {
      const auto range = ranges_.find(rows);
      return rows.resident_bytes(device_) == bytes && range != ranges_.end() &&
             range->second.is_resident && worth(rows, range->second) < limit;
    });
    if (match != end) std::rotate(victims_.rbegin(), match, match + 1);
  }

  /// Ranges of `bytes` in all, each worth less than `limit`. Their worth may have grown since the
  /// ranking, so it is asked again.
  template <class Test>
  [[nodiscard]] std::optional<Ranges> find_victims(std::int64_t bytes, double limit,
                                                   const Test& may_drop) {
    Ranges victims;
    // Each is looked at once, so that a pass takes no more time than its length.
    while (bytes > 0 && !victims_.empty()) {
      const WeightRows rows = victims_.back();
      const auto range = ranges_.find(rows);
      if (range != ranges_.end() && range->second.is_resident) {
        const bool is_worse = worth(rows, range->second) < limit;
        // It has not risen since the ranking, so those behind it are no worse either.
        if (!is_worse && range->second.last_use < ranked_at_) break;
        if (is_worse && may_drop(rows)) {
          victims.push_back(rows);
          bytes -= rows.resident_bytes(device_);
        }
      }
      victims_.pop_back();
    }
    if (bytes <= 0) return victims;
    victims_.insert(victims_.end(), victims.rbegin(), victims.rend());
    return std::nullopt;
  }

  c10::Device device_;
  std::unordered_map<WeightRows, Range, WeightRows::Hash> ranges_;
  std::size_t most_ranges_ = kSpareRanges;
  std::unordered_set<const StreamedModel*> idle_;
  /// The resident ranges that may make room, with the first to go at the back.
  Ranges victims_;
  /// It counts uses and rankings.
  std::int64_t clock_ = 0;
  std::int64_t ranked_at_ = 0;
  const StreamedModel* ranked_for_ = nullptr;
};

}  // namespace bigtorch::detail
