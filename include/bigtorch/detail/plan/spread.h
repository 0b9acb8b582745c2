#pragma once

// Note [Resident set]
// A model is read in a cycle, the worst case for any cache that evicts the oldest entry: with half
// the model in RAM, all of it is read on every pass. So one set stays resident for as long as the
// cycle lasts, and the rest is spread evenly along the order of use, so that reads overlap the
// resident layers' compute.

#include <algorithm>
#include <map>
#include <unordered_map>
#include <vector>

#include "bigtorch/detail/plan/cost.h"

namespace bigtorch::detail {

using Costs = std::vector<WeightCost>;

template <class Item, class Test>
[[nodiscard]] std::int64_t bytes_where(const std::vector<Item>& items, const Test& test) {
  std::int64_t bytes = 0;
  for (const Item& item : items) bytes += test(item) ? item.bytes : 0;
  return bytes;
}

[[nodiscard]] inline std::int64_t total_bytes(const Costs& costs) {
  return bytes_where(costs, [](const WeightCost&) { return true; });
}

/// Moves the items that pass `test` from one list to the other.
template <class Item, class Test>
void move_where(std::vector<Item>& from, std::vector<Item>& to, const Test& test) {
  auto kept = from.begin();
  for (const Item& item : from) {
    if (test(item)) {
      to.push_back(item);
    } else {
      *kept++ = item;
    }
  }
  from.erase(kept, from.end());
}

/// The same for as many of them as `room` allows, evenly spaced. It lowers `room` by their bytes.
template <class Item, class Test>
void move_evenly(std::vector<Item>& from, std::vector<Item>& to, std::int64_t& room,
                 const Test& test) {
  const auto take_if_fits = [&](const Item& item) {
    if (item.bytes > room) return false;
    room -= item.bytes;
    return true;
  };
  const double share = static_cast<double>(room) /
                       static_cast<double>(std::max<std::int64_t>(bytes_where(from, test), 1));
  double credit = 0;
  move_where(from, to, [&](const Item& item) {
    if (!test(item)) return false;
    const auto bytes = static_cast<double>(item.bytes);
    credit += bytes * share;
    if (credit < bytes / 2 || !take_if_fits(item)) return false;
    credit -= bytes;
    return true;
  });
  move_where(from, to, [&](const Item& item) { return test(item) && take_if_fits(item); });
}

/// Takes up to `room` bytes of weights out of `costs`: the most used first, small before large, and
/// evenly spaced within each such class.
[[nodiscard]] inline Costs take_evenly(Costs& costs, std::int64_t room) {
  Costs taken;
  for (const Use use : {Use::kEveryPass, Use::kExpert, Use::kLookup}) {
    for (const bool small : {true, false}) {
      move_evenly(costs, taken, room, [&](const WeightCost& cost) {
        return cost.use == use && (cost.bytes <= kSmallBytes) == small;
      });
    }
  }
  return taken;
}

/// The bytes of the weights that pass `test`, by their need.
template <class Test>
[[nodiscard]] std::map<std::int64_t, std::int64_t> bytes_by_need(const Costs& costs,
                                                                 const Test& test) {
  std::map<std::int64_t, std::int64_t> bytes;
  for (const WeightCost& cost : costs) {
    if (test(cost)) bytes[cost.need] += cost.bytes;
  }
  return bytes;
}

/// The need below which half of the bytes read in each pass lie.
[[nodiscard]] inline std::int64_t typical_need(const Costs& costs) {
  const auto is_read = [](const WeightCost& cost) { return cost.use != Use::kLookup; };
  std::int64_t left = bytes_where(costs, is_read) / 2;
  for (const auto& [need, bytes] : bytes_by_need(costs, is_read)) {
    if ((left -= bytes) <= 0) return need;
  }
  return 0;
}

/// The experts that a token has chosen from stacks are all read at once, so the window should hold
/// a good part of their module.
[[nodiscard]] inline std::int64_t window_for_experts(const Costs& streamed, std::int64_t budget) {
  std::int64_t largest = 0;
  for (const auto& cost : streamed) {
    if (cost.by_row && cost.use == Use::kExpert) largest = std::max(largest, cost.whole);
  }
  return std::min(largest / 2, budget / 32);
}

struct WindowRange {
  /// Below this some op cannot run.
  std::int64_t least = 0;
  /// Each op that fits in `room` at all runs whole.
  std::int64_t whole = 0;
  /// Two more weights can be on their way meanwhile.
  std::int64_t ample = 0;
};

/// `room` is what the window can have of `budget`, which it shares with resident weights.
[[nodiscard]] inline WindowRange window_range(const Costs& streamed, std::int64_t room,
                                              std::int64_t budget) {
  // Where it is cheap, there is room for an op that takes all the weights of a module, or all the
  // rows of an embedding.
  const std::int64_t cheap = std::clamp(room / 8, std::min(room, 16 * kMiB), 128 * kMiB);
  WindowRange range;
  std::unordered_map<int, std::int64_t> module_bytes;
  for (const auto& cost : streamed) {
    range.least = std::max(range.least, cost.least);
    if (cost.need <= room) range.whole = std::max(range.whole, cost.need);
    module_bytes[cost.module] += cost.whole;
  }
  for (const auto& [module, bytes] : module_bytes) {
    if (bytes <= cheap) range.ample = std::max(range.ample, bytes);
  }
  range.whole = std::max(range.whole, range.least);
  const std::int64_t deep =
      std::max(range.whole + 2 * typical_need(streamed), std::min(4 * kMiB, budget / 8));
  range.ample = std::max({range.ample, range.whole, window_for_experts(streamed, budget),
                          std::min(deep, total_bytes(streamed) / 2)});
  return range;
}

/// Takes out the outliers, such as an output head, that are cheaper to keep than to make room for
/// in the window.
[[nodiscard]] inline Costs take_outliers(Costs& costs, std::int64_t room, std::int64_t min_window) {
  const auto may_keep = [&](const WeightCost& cost) { return !cost.by_row && cost.need <= room; };
  std::int64_t floor = min_window;
  for (const auto& cost : costs) {
    if (!may_keep(cost)) floor = std::max(floor, cost.need <= room ? cost.need : cost.least);
  }
  // Keeping all of them is best. Otherwise the cut is the lowest that fits, from the typical up.
  const std::int64_t typical = typical_need(costs);
  std::int64_t kept = bytes_where(costs, may_keep);
  std::int64_t cut = 0;
  for (const auto& [need, bytes] : bytes_by_need(costs, may_keep)) {
    if ((cut == 0 || cut >= typical) && kept + std::max(cut, floor) <= room) break;
    kept -= bytes;
    cut = need;
  }
  Costs outliers;
  move_where(costs, outliers,
             [&](const WeightCost& cost) { return may_keep(cost) && cost.need > cut; });
  return outliers;
}

/// Takes out of `costs` what stays on a device with `room` bytes, leaving space for a window.
[[nodiscard]] inline Costs take_resident(Costs& costs, std::int64_t room, std::int64_t min_window) {
  if (total_bytes(costs) <= room) return std::exchange(costs, {});
  Costs resident;
  move_where(costs, resident, [](const WeightCost& cost) { return cost.fixed; });
  room -= total_bytes(resident);
  const Costs outliers = take_outliers(costs, room, min_window);
  room -= total_bytes(outliers);

  const WindowRange range = window_range(costs, room, room);
  const std::int64_t whole = std::max(range.whole, min_window);
  const std::int64_t small = bytes_where(costs, [](const WeightCost& cost) {
    return cost.use == Use::kEveryPass && cost.bytes <= kSmallBytes;
  });
  // Where the budget is tight, small weights and prefetching share what is spare.
  const std::int64_t spare = std::max<std::int64_t>(room - whole, 0);
  const std::int64_t window =
      std::clamp(range.ample, whole, whole + spare - std::min(small, spare / 2));
  const Costs spread = take_evenly(costs, room - window);
  resident.insert(resident.end(), outliers.begin(), outliers.end());
  resident.insert(resident.end(), spread.begin(), spread.end());
  return resident;
}

}  // namespace bigtorch::detail
