#pragma once

#include <c10/util/hash.h>

#include <deque>
#include <string>

#include "bigtorch/detail/memory/tally.h"
#include "bigtorch/detail/plan/cost.h"

namespace bigtorch::detail {

struct StreamedModel;

/// A weight that passes through a window whenever it is not resident.
struct StreamedWeight {
  std::string name;
  StoredWeight stored;
  /// Its stored size.
  std::int64_t bytes;
  WeightCost cost;
  /// Where ops use it.
  c10::Device device;
  /// Whether its rows may stay on that device, and whether they may stay in RAM on their way there.
  bool follows_use;
  bool may_stay_in_ram;
  const StreamedModel* model;
  Tally* tally;
  /// Whether an op has taken it from the window yet. The window's mutex guards this.
  mutable bool was_used = false;
};

/// The streamed weights of one load, in the order of their registration.
struct StreamedModel {
  std::deque<StreamedWeight> weights;
  std::int64_t bytes = 0;
  /// Whether the page cache may keep what is read more than once, since RAM is plentiful beyond the
  /// budget.
  bool uses_page_cache = false;
};

/// Some rows of a streamed weight: what an op asks a window for.
struct WeightRows {
  const StreamedWeight* weight = nullptr;
  RowRange rows{};

  [[nodiscard]] static WeightRows all_of(const StreamedWeight& weight) {
    return {&weight, weight.stored.all_rows()};
  }

  /// What an op is likely to take at once: all the rows, or this rank's share of one matrix.
  [[nodiscard]] static WeightRows usual_of(const StreamedWeight& weight) {
    const SharesPtr& shares = weight.cost.shares;
    return shares && shares->own.size() == 1 ? WeightRows{&weight, shares->own[0]} : all_of(weight);
  }

  /// One index of the first dimension of a stack.
  [[nodiscard]] static WeightRows expert_of(const StreamedWeight& stack, std::int64_t expert) {
    const std::int64_t rows = stack.stored.all_rows().end / stack.stored.sizes[0];
    return {&stack, {expert * rows, (expert + 1) * rows}};
  }

  /// This rank's share if they lie within that, or else the whole weight.
  [[nodiscard]] WeightRows enclosing() const {
    const SharesPtr& shares = weight->cost.shares;
    const std::optional<RowRange> share = shares ? shares->own_around(rows) : std::nullopt;
    return share ? WeightRows{weight, *share} : all_of(*weight);
  }

  [[nodiscard]] bool is_whole() const { return rows == weight->stored.all_rows(); }
  [[nodiscard]] std::int64_t bytes() const {
    return is_whole() ? weight->bytes : weight->stored.bytes(rows);
  }

  [[nodiscard]] double share_of(const WeightRows& other) const {
    return static_cast<double>(rows.size()) / static_cast<double>(other.rows.size());
  }

  /// The room that they take in a window.
  [[nodiscard]] std::int64_t footprint(c10::Device device) const {
    return detail::footprint(weight->stored, rows, !device.is_cpu());
  }

  /// The room that they take by themselves.
  [[nodiscard]] std::int64_t resident_bytes(c10::Device device) const {
    return device.is_cpu() ? bytes() : footprint(device);
  }

  /// Whether they are worth keeping without the rest of their weight, and would be aligned as they
  /// are within it. See Note [Alignment].
  [[nodiscard]] bool can_stay() const {
    if (*this == enclosing()) return true;
    const Use use = weight->cost.use;
    const bool is_aligned =
        weight->stored.codec ||
        weight->stored.bytes({0, rows.begin}) % alignment(!weight->device.is_cpu()) == 0;
    return is_aligned && (use == Use::kExpert || (use == Use::kEveryPass && bytes() > kSmallBytes));
  }

  bool operator==(const WeightRows&) const = default;
  struct Hash {
    std::size_t operator()(const WeightRows& key) const {
      return c10::get_hash(key.weight, key.rows.begin, key.rows.end);
    }
  };
};

using WantedRows = c10::SmallVector<WeightRows, 4>;

[[nodiscard]] inline std::int64_t footprint(c10::ArrayRef<WeightRows> wanted, c10::Device device) {
  std::int64_t bytes = 0;
  for (const WeightRows& rows : wanted) bytes += rows.footprint(device);
  return bytes;
}

}  // namespace bigtorch::detail
