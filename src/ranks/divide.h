#pragma once

// Which weights get shares, and where those are cut. It is all integer arithmetic on what the ranks
// have in common, so that each comes to the same answer.

#include <numeric>
#include <optional>
#include <vector>

#include "bigtorch/detail/plan/cost.h"
#include "bigtorch/detail/weight/pending.h"

namespace bigtorch::detail {

/// A matrix or a stack of matrices that has rows for every rank.
struct Divisible {
  int owner = 0;
  StoredWeight stored;
  std::int64_t matrices = 1;
  /// The rows of each matrix, and the number of which each share but the last is a multiple.
  std::int64_t rows = 0;
  std::int64_t unit = 1;
};

/// A share should start at an aligned address, on a head of permuted rows, and on a block of
/// scales.
[[nodiscard]] inline std::int64_t rows_in_unit(const StoredWeight& stored, std::int64_t rows,
                                               int ranks) {
  constexpr std::int64_t kBlockRows = 128;
  constexpr std::int64_t kUnitsForEachRank = 16;
  constexpr std::int64_t kAlignment = alignment(/*on_accelerator=*/true);
  std::int64_t unit = stored.codec ? std::max<std::int64_t>(stored.rows_needed(0, {0, 1}).size(), 1)
                                   : kAlignment / std::gcd(kAlignment, stored.row_bytes());
  if (rows < unit * ranks) unit = 1;
  while (2 * unit <= kBlockRows && rows >= 2 * unit * kUnitsForEachRank * ranks) unit *= 2;
  return unit;
}

[[nodiscard]] inline std::optional<Divisible> as_divisible(
    const ModuleTree& tree, int owner, const PendingWeight& weight, int ranks,
    const std::vector<std::string>& expert_modules) {
  const auto& node = tree[owner];
  if (!weight.is_new || !node.is_parameter() || !c10::isFloatingType(weight.dtype) ||
      weight.stored->bytes() == 0) {
    return std::nullopt;
  }
  const WeightCost cost = cost_of(tree, owner, weight.stored.get(), false, expert_modules);
  if (cost.use == Use::kLookup || !(cost.divisible || cost.by_row)) return std::nullopt;
  StoredWeight stored = *weight.stored;
  if (!stored.is_packed() && !node.tensor.is_contiguous()) {
    stored = StoredWeight::plain(to_memory_order(stored.parts[0].source, kept_strides(node.tensor)),
                                 stored.dtype);
  }
  const std::int64_t matrices = cost.by_row ? stored.sizes[0] : 1;
  stored = with_short_rows(std::move(stored));
  const std::int64_t rows = stored.all_rows().end / matrices;
  if (rows < ranks) return std::nullopt;
  const std::int64_t unit = rows_in_unit(stored, rows, ranks);
  return Divisible{owner, std::move(stored), matrices, rows, unit};
}

/// A small matrix, such as a router, takes less time to multiply than to exchange. Such ones stay
/// whole on every rank, unless they are a good part of the model.
inline void keep_small_ones_whole(std::vector<Divisible>& weights) {
  const auto is_small = [](const Divisible& weight) {
    return weight.stored.bytes() <= kSmallBytes;
  };
  std::int64_t all = 0;
  std::int64_t small = 0;
  for (const Divisible& weight : weights) {
    all += weight.stored.bytes();
    small += is_small(weight) ? weight.stored.bytes() : 0;
  }
  if (small <= all / 16) std::erase_if(weights, is_small);
}

/// The bounds of shares that are in proportion to the ranks' `room`, and of which none is empty.
[[nodiscard]] inline std::vector<std::int64_t> bounds_of_shares(
    const Divisible& weight, const std::vector<std::int64_t>& room) {
  __extension__ using Wide = __int128;
  const Wide all = std::accumulate(room.begin(), room.end(), Wide{0});
  const std::int64_t ranks = std::ssize(room);
  std::vector<std::int64_t> bounds{0};
  Wide before = 0;
  for (std::int64_t rank = 1; rank < ranks; ++rank) {
    before += room[rank - 1];
    const auto nearest =
        static_cast<std::int64_t>((2 * before * weight.rows / weight.unit / all + 1) / 2);
    bounds.push_back(weight.unit * std::clamp(nearest, bounds.back() / weight.unit + 1,
                                              weight.rows / weight.unit - (ranks - rank)));
  }
  bounds.push_back(weight.rows);
  return bounds;
}

}  // namespace bigtorch::detail
