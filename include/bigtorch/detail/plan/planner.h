#pragma once

// From a device map or a strategy to the exact bytes that each device will hold.

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "bigtorch/detail/plan/balance.h"
#include "bigtorch/detail/plan/movable.h"
#include "bigtorch/detail/plan/sequential.h"
#include "bigtorch/detail/weight/pending.h"
#include "bigtorch/plan/strategy.h"

namespace bigtorch::detail {

struct PlanRequest {
  DeviceMapOption device_map{};
  /// Empty: no limit. A strategy needs budgets.
  MaxMemory max_memory{};
  std::vector<std::string> no_split_module_classes{};
  std::vector<std::string> expert_modules{"experts"};
  /// Where offloaded weights are used. Default: the first accelerator in the map, else the CPU.
  std::optional<Placement> main_device{};
  /// Weights placed on the CPU are offloaded even if the CPU is the main device.
  bool offload_cpu = false;
  std::int64_t min_window = 0;
  /// Whether the model joins a MemoryPool.
  bool shares_pool = false;
  /// Whether the offloaded weights of a map may come to stay on the main device.
  bool follows_use = false;
  /// Whether there is a folder for weights that are in no file.
  bool can_spill = false;
};

class ResidencyPlanner {
 public:
  /// `weights` is by node, and the tree has their sizes.
  ResidencyPlanner(const ModuleTree& tree, const std::vector<PendingWeight>& weights,
                   PlanRequest request)
      : tree_(tree),
        weights_(weights),
        request_(std::move(request)),
        budgets_(request_.max_memory) {
    for (const int owner : tree_.owners()) note_buffers_for(owner);
    size_window_for_shares();
  }

  [[nodiscard]] Residency plan() {
    using Strategy = DeviceMapOption::Strategy;
    Residency result;
    if (const auto& map = request_.device_map.map()) {
      result = size_window(resolve(tree_, *map), request_.main_device);
    } else if (request_.device_map.strategy() == Strategy::kAuto) {
      result = spread();
    } else {
      result = as_accelerate();
    }
    if (const auto device = over_budget(result)) {
      check_disk_budget(budgets_, result.bytes[Placement::disk()]);
      fail<BudgetError>("the budget for device ", *device, " is ", grouped(budget(*device)),
                        " bytes, but this model needs at least ", grouped(result.bytes[*device]),
                        " there");
    }
    const bool is_auto =
        !request_.device_map.map() && request_.device_map.strategy() == Strategy::kAuto;
    const bool has_shares = window_for_shares_ > 0;
    if (is_auto && (request_.shares_pool || !result.streamed.empty() || has_shares)) {
      make_movable(result, tree_, free_to_move(result), request_.shares_pool);
    } else if (has_shares) {
      make_shares_movable(result, tree_, free_to_move(result), request_.shares_pool);
    } else if (request_.follows_use) {
      let_offloaded_stay(result);
    }
    for (const WeightCost& cost : result.streamed) {
      Demand& demand = result.demands[cost.device];
      demand.streamed.push_back(cost);
      demand.follows_use = cost.follows_use;
      demand.min_window = std::max(request_.min_window, window_for_shares_);
    }
    return result;
  }

 private:
  [[nodiscard]] std::int64_t budget(Placement device) const { return budget_of(budgets_, device); }

  /// The weights that can be dropped and read again, each with the device that computes with it.
  [[nodiscard]] Costs free_to_move(const Residency& plan) const {
    Costs result;
    for (const WeightCost& on_main : costs(plan.main)) {
      const int owner = on_main.node;
      const Placement& place = plan.placement[owner];
      const WeightCost each = place.is_accelerator() ? cost(owner, place) : on_main;
      const bool has_file = weights_[owner].in_file || place.is_disk() ||
                            (request_.shares_pool && request_.can_spill);
      const bool has_window = request_.shares_pool || each.device == plan.main;
      if (!each.fixed && (each.shares || (has_file && has_window))) result.push_back(each);
    }
    return result;
  }

  [[nodiscard]] std::optional<Placement> over_budget(const Residency& plan) const {
    for (const auto& [device, bytes] : plan.bytes) {
      if (bytes > budget(device)) return device;
    }
    return std::nullopt;
  }

  [[nodiscard]] WeightCost cost(int owner, Placement device) const {
    const PendingWeight& weight = weights_[owner];
    WeightCost cost = cost_of(tree_, owner, weight.stored.get(), device.is_accelerator(),
                              request_.expert_modules);
    if (weight.keeps_only_share())
      cost = cost_of_share(cost, weight.shares, device.is_accelerator());
    if (weight.mapped && device.is_cpu()) cost.bytes = 0;
    cost.fixed = cost.bytes == 0 || weight.fixed;
    cost.device = device;
    return cost;
  }

  [[nodiscard]] const Costs& costs(Placement main) const {
    const auto [known, is_new] = costs_.try_emplace(main);
    if (!is_new) return known->second;
    known->second.reserve(tree_.size());
    for (const int owner : tree_.owners()) known->second.push_back(cost(owner, main));
    return known->second;
  }

  void note_buffers_for(int owner) {
    const PendingWeight& weight = weights_[owner];
    if (!weight.stored || tree_[owner].bytes() == 0) return;
    const auto& parts = weight.stored->parts;
    stages_ = stages_ || !tree_[owner].tensor.is_contiguous() ||
              std::any_of(parts.begin(), parts.end(), std::mem_fn(&Part::needs_staging));
    if (!weight.is_encoded()) return;
    const std::int64_t need =
        decoding_need(tree_, cost(owner, 0), weight.visible_dtype(), tightest_budget(budgets_));
    scratch_ = std::max({scratch_, need, request_.min_window});
  }

  /// An op other than a product may ask for rows of other ranks, so each device that computes has a
  /// small window even if all else is resident. It takes over the part of `min_window`.
  void size_window_for_shares() {
    const std::int64_t most = std::min(kDecodedBlockBytes, tightest_budget(budgets_) / 32);
    for (const int owner : tree_.owners()) {
      if (!weights_[owner].keeps_only_share()) continue;
      const WeightCost share = cost(owner, 0);
      window_for_shares_ = std::max(
          {window_for_shares_, share.least, request_.min_window, std::min(4 * share.need, most)});
    }
    if (window_for_shares_ > 0) request_.min_window = 0;
  }

  [[nodiscard]] std::int64_t staging_each() const {
    std::int64_t largest = 0;
    for (const auto& node : tree_.nodes()) largest = std::max(largest, node.bytes());
    // Four times, since the file's dtype may be that much wider.
    return staging_within(budgets_, 4 * largest);
  }

  [[nodiscard]] bool stages_on(Placement device, bool uses_accelerator) const {
    return stages_ || (device.is_cpu() && uses_accelerator);
  }

  [[nodiscard]] static bool computes_on(Placement device, bool uses_accelerator) {
    return device.is_accelerator() || !uses_accelerator;
  }

  /// What a device needs beside weights and the window for the streamed ones.
  [[nodiscard]] std::int64_t overhead(Placement device, bool uses_accelerator) const {
    return (stages_on(device, uses_accelerator) ? staging_ * kReaders : 0) +
           (computes_on(device, uses_accelerator) ? scratch_ + window_for_shares_ : 0);
  }

  /// Counts the bytes on each device, and sizes the window in the room that is left.
  [[nodiscard]] Residency size_window(std::vector<Placement> placement,
                                      std::optional<Placement> main_device) const {
    Residency plan;
    placement = with_ties_together(tree_, std::move(placement));
    for (const int owner : tree_.owners()) plan.main = std::min(plan.main, placement[owner]);
    const bool uses_accelerator =
        plan.main.is_accelerator() || main_device.value_or(plan.main).is_accelerator();
    plan.main = main_device.value_or(plan.main);
    plan.staging = staging_;
    for (const auto& cost : costs(plan.main)) {
      Placement where = placement[cost.node];
      if (cost.fixed && !where.is_accelerator()) where = plan.main;
      const bool offloaded =
          where.is_disk() || (where.is_cpu() && (!plan.main.is_cpu() || request_.offload_cpu));
      if (offloaded && !cost.fixed) plan.streamed.push_back(cost);
      const bool as_on_main = plan.main.is_accelerator() == where.is_accelerator();
      plan.bytes[where] += as_on_main               ? cost.bytes
                           : where.is_accelerator() ? this->cost(cost.node, where).bytes
                                                    : tree_[cost.node].bytes();
      for (const int i : tree_.group(cost.node)) placement[i] = where;
    }
    plan.placement = std::move(placement);
    plan.bytes.try_emplace(plan.main);
    plan.bytes.try_emplace(Placement::cpu());
    add_working_memory(plan, uses_accelerator);
    return plan;
  }

  void add_working_memory(Residency& plan, bool uses_accelerator) const {
    for (auto& [device, bytes] : plan.bytes) {
      if (device.is_disk()) continue;
      const bool computes = computes_on(device, uses_accelerator);
      const std::int64_t scratch = computes ? scratch_ : 0;
      plan.demands[device] = {bytes, scratch, stages_on(device, uses_accelerator)};
      bytes += overhead(device, uses_accelerator);
      Layout& layout = plan.layouts[device];
      if (device == plan.main && !plan.streamed.empty()) {
        const std::int64_t room = budget(device) - bytes;
        const WindowRange range = window_range(plan.streamed, room, budget(device));
        plan.window = std::max({std::min(range.ample, room), range.least, request_.min_window});
        bytes += layout.window = plan.window;
      }
      layout.window += computes ? window_for_shares_ : 0;
      layout.scratch = budget(device) - bytes + scratch;
    }
    plan.budgets = budgets_;
  }

  /// The "auto" strategy. See Note [Resident set].
  [[nodiscard]] Residency spread() const {
    std::vector<Placement> gpus;
    for (const auto& [device, bytes] : budgets_) {
      if (device.is_accelerator() && bytes > 0) gpus.push_back(device);
    }
    const Placement main = gpus.empty() ? Placement::cpu() : gpus[0];
    const auto room = [&](Placement device) {
      return budgets_.contains(device) ? budget(device) - overhead(device, !gpus.empty()) : 0;
    };
    std::vector<Placement> placement(tree_.size(), Placement::disk());
    const auto put = [&](const Costs& taken, Placement device) {
      for (const auto& cost : taken) placement[cost.node] = device;
    };

    Costs left = costs(main);
    for (; gpus.size() > 1; gpus.pop_back()) {
      double all_room = 1;
      for (const Placement gpu : gpus) all_room += static_cast<double>(room(gpu));
      const double share = static_cast<double>(room(gpus.back())) / all_room;
      put(take_last(left, share, room(gpus.back())), gpus.back());
    }
    put(take_resident(left, room(main), request_.min_window), main);
    if (main.is_accelerator()) put(take_evenly(left, room(Placement::cpu())), Placement::cpu());
    return size_window(std::move(placement), main);
  }

  /// Takes whole modules from the end, until they are `share` of the bytes or fill `room`.
  [[nodiscard]] Costs take_last(Costs& costs, double share, std::int64_t room) const {
    auto wanted = static_cast<std::int64_t>(share * static_cast<double>(total_bytes(costs)));
    std::map<int, std::int64_t, std::greater<>> module_bytes;
    for (const auto& cost : costs) module_bytes[cost.module] += cost.bytes;
    std::set<int> modules;
    for (const auto& [module, bytes] : module_bytes) {
      if (wanted <= 0 || bytes > room) continue;
      modules.insert(module);
      wanted -= bytes;
      room -= bytes;
    }
    Costs taken;
    move_where(costs, taken, [&](const auto& cost) { return modules.contains(cost.module); });
    return taken;
  }

  /// accelerate does not count buffers of offloaded modules, padding or staging. Where its map
  /// would break a budget through them, or leave an op no room to run whole, it is made again for a
  /// smaller one.
  [[nodiscard]] Residency as_accelerate() const {
    using Strategy = DeviceMapOption::Strategy;
    const Strategy strategy = request_.device_map.strategy();
    InferOptions options{.max_memory = budgets_,
                         .no_split_module_classes = request_.no_split_module_classes};
    if (strategy != Strategy::kSequential) {
      options.max_memory =
          balance(tree_, {.max_memory = budgets_,
                          .no_split_module_classes = options.no_split_module_classes,
                          .low_zero = strategy == Strategy::kBalancedLow0});
    }
    for (std::int64_t step = 1;; step *= 2) {
      Residency plan = size_window(resolve(tree_, SequentialPlanner(tree_, options).plan()), {});
      const std::int64_t lacking =
          window_range(plan.streamed, budget(plan.main), budget(plan.main)).whole - plan.window;
      const auto device = lacking > 0 ? plan.main : over_budget(plan);
      const ByteSize* allowed = device ? options.max_memory.find(*device) : nullptr;
      if (allowed == nullptr || device->is_disk() || *allowed == 0) return plan;
      const std::int64_t cut = std::max({step, lacking, plan.bytes[*device] - budget(*device)});
      options.max_memory.set(*device, std::max<std::int64_t>(*allowed - cut, 0));
    }
  }

  const ModuleTree& tree_;
  const std::vector<PendingWeight>& weights_;
  PlanRequest request_;
  MaxMemory budgets_;
  /// Those of all weights, by the main device that was asked about.
  mutable std::map<Placement, Costs> costs_;
  std::int64_t staging_ = staging_each();
  /// Whether some weight is cast or rearranged on its way in.
  bool stages_ = false;
  /// The most that an op needs to decode its weights.
  std::int64_t scratch_ = 0;
  std::int64_t window_for_shares_ = 0;
};

}  // namespace bigtorch::detail
