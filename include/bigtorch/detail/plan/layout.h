#pragma once

// How the budget of a device is divided among the models of a pool.

#include <algorithm>
#include <map>
#include <vector>

#include "bigtorch/detail/plan/budgets.h"
#include "bigtorch/detail/plan/spread.h"

namespace bigtorch::detail {

/// What one model asks of one device.
struct Demand {
  /// Weights and buffers that cannot leave.
  std::int64_t fixed = 0;
  std::int64_t scratch = 0;
  /// Whether the reader threads need staging memory there.
  bool stages = false;
  /// The weights that may pass through the device's window.
  Costs streamed{};
  bool follows_use = false;
  std::int64_t min_window = 0;
};
using Demands = std::map<Placement, Demand>;

/// The parts of a budget, beside fixed weights and staging memory.
struct Layout {
  std::int64_t window = 0;
  std::int64_t scratch = 0;
  /// For the weights whose place follows their use.
  std::int64_t residents = 0;
};
using Layouts = std::map<Placement, Layout>;

/// In a model whose weights follow use, those that are far larger than the rest stay resident while
/// it runs, so the window need not hold them.
[[nodiscard]] inline WindowRange window_range(const Demand& demand, std::int64_t room) {
  WindowRange range = window_range(demand.streamed, room, room);
  if (demand.follows_use) {
    const std::int64_t typical = typical_need(demand.streamed);
    const std::int64_t all = total_bytes(demand.streamed);
    range.ample = std::max({std::min(3 * typical, all / 2), std::min({4 * kMiB, all / 4, room / 8}),
                            window_for_experts(demand.streamed, room)});
    const std::int64_t beside = room - range.whole;
    const std::int64_t rest = std::max(std::min(typical, range.whole), range.least);
    if (range.whole > range.ample && rest <= beside) range.ample = std::min(range.ample, beside);
    if (range.ample <= beside) range.whole = rest;
  }
  range.least = std::max(range.least, demand.min_window);
  range.whole = std::max(range.whole, range.least);
  range.ample = std::max(range.ample, range.whole);
  return range;
}

/// The window for these models, where `room` is for it and the resident weights together.
[[nodiscard]] inline std::int64_t shared_window(const std::vector<const Demand*>& demands,
                                                std::int64_t room) {
  std::int64_t floor = 0;
  std::int64_t largest = 0;
  std::int64_t sum = 0;
  std::vector<std::int64_t> model_bytes{0};
  for (const Demand* demand : demands) {
    if (demand->streamed.empty()) continue;
    const WindowRange range = window_range(*demand, room);
    floor = std::max(floor, range.whole);
    largest = std::max(largest, range.ample);
    sum += range.ample;
    model_bytes.push_back(demand->follows_use ? total_bytes(demand->streamed) : 0);
    model_bytes[0] += model_bytes.back();
  }
  std::int64_t window = std::min(std::max(largest, std::min(sum, room / 16)), room);
  // Reading ahead is worth less than a model, or all of them, that need not be read at all.
  for (const std::int64_t bytes : model_bytes) {
    if (bytes + floor <= room) window = std::min(window, room - bytes);
  }
  return std::max(window, floor);
}

/// If the budget is too small, `residents` is negative.
[[nodiscard]] inline Layout divide_budget(const std::vector<const Demand*>& demands,
                                          Placement device, const MaxMemory& budgets) {
  Layout layout;
  std::int64_t taken = 0;
  for (const Demand* demand : demands) {
    taken += demand->fixed;
    layout.scratch = std::max(layout.scratch, demand->scratch);
  }
  taken += std::ranges::any_of(demands, &Demand::stages) ? staging_within(budgets) * kReaders : 0;
  const std::int64_t budget = budget_of(budgets, device);
  layout.window = shared_window(demands, budget - taken - layout.scratch);
  // More scratch memory lets threads decode at the same time.
  const std::int64_t spare = budget - taken - layout.scratch - layout.window;
  const std::int64_t more =
      budgets.contains(device) ? (48 * layout.scratch <= spare ? 3 * layout.scratch : 0) : spare;
  layout.scratch += more;
  layout.residents = spare - more;
  return layout;
}

/// Throws BudgetError.
[[nodiscard]] inline Layout lay_out(const std::vector<const Demand*>& demands, Placement device,
                                    const MaxMemory& budgets) {
  Layout layout = divide_budget(demands, device, budgets);
  if (layout.residents >= 0) return layout;
  // The window and the staging memory grow with the budget, so what lacks now may not be enough.
  MaxMemory enough = budgets;
  for (; layout.residents < 0; layout = divide_budget(demands, device, enough))
    enough.set(device, enough.at(device) - layout.residents);
  fail<BudgetError>("the pool's budget for device ", device, " is ", grouped(budgets.at(device)),
                    " bytes, but its models need at least ", grouped(enough.at(device)), " there");
}

}  // namespace bigtorch::detail
