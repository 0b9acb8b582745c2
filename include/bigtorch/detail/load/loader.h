#pragma once

// The steps of a load: match keys, choose dtypes, plan, install.

#include <vector>

#include "bigtorch/detail/init/guards.h"
#include "bigtorch/detail/load/choose.h"
#include "bigtorch/detail/load/install.h"
#include "bigtorch/detail/load/match_checkpoint.h"
#include "bigtorch/detail/plan/planner.h"
#include "bigtorch/detail/plan/resolve.h"

namespace bigtorch::detail {

/// Gives the tree the sizes at which the weights will be kept.
inline void assume_sizes(ModuleTree& tree, const std::vector<PendingWeight>& weights) {
  for (const int owner : tree.owners()) {
    const PendingWeight& weight = weights[owner];
    tree.assume_bytes(
        owner, weight.stored ? weight.kept_bytes() : byte_size(tree[owner].sizes, weight.dtype));
  }
}

/// Plans with the budgets of a shared pool, if there is one. What its models leave of them is only
/// settled when this one joins, but accelerate's strategies would fill all that they are given.
inline void plan_within(const std::optional<MemoryPool>& pool, PlanRequest& request) {
  if (!pool) return;
  if (!request.max_memory.empty())
    fail("max_memory cannot be given with a pool, which has its own budgets");
  const bool fills = !request.device_map.map() &&
                     request.device_map.strategy() != DeviceMapOption::Strategy::kAuto;
  request.max_memory = fills ? pool->state()->budgets_left() : pool->max_memory();
  request.shares_pool = true;
}

/// Plans where the weights go, once it is known which of them may be streamed.
[[nodiscard]] inline Residency plan_residency(ModuleTree& tree, std::vector<PendingWeight>& weights,
                                              bool offload_buffers, PlanRequest request) {
  assume_sizes(tree, weights);
  for (const int owner : tree.owners()) {
    PendingWeight& weight = weights[owner];
    weight.fixed = weight.fixed || !weight.stored || (tree[owner].is_buffer() && !offload_buffers);
  }
  return ResidencyPlanner(tree, weights, std::move(request)).plan();
}

class Loader {
 public:
  Loader(ModuleRef model, const CheckpointLocation& location, const LoadOptions& options)
      : options_(options), name_(location.path().string()), tree_(model), weights_(tree_.size()) {
    require_no_init_guard();
    Match match = match_checkpoint(tree_, location, options);
    for (const auto& dtype : {options.dtype, options.compute_dtype}) {
      if (dtype && !c10::isFloatingType(*dtype))
        fail(dtype_name(*dtype), " is not a floating dtype");
    }
    for (const int owner : tree_.owners())
      weights_[owner] = choose_weight(tree_, owner, match.sources[owner], options);
    report_ = std::move(match.report);
  }

  [[nodiscard]] LoadReport load_and_dispatch() && {
    return install(plan_dispatch(), /*dispatch=*/true);
  }

  [[nodiscard]] PlanPreview preview() && { return preview_of(tree_, plan_dispatch()); }

  [[nodiscard]] LoadReport load_in_place() && {
    const auto& map = options_.device_map.map();
    if (options_.compute_dtype ||
        options_.device_map.strategy() != DeviceMapOption::Strategy::kAuto ||
        !options_.max_memory.empty() || !options_.quantize.empty() || options_.ranks) {
      fail(
          "a strategy, max_memory, compute_dtype, ranks and quantize need "
          "load_checkpoint_and_dispatch");
    }
    std::vector<Placement> placement =
        map ? resolve(tree_, *map) : std::vector<Placement>(tree_.size());
    for (int i = 0; i < tree_.size(); ++i) {
      const auto& node = tree_[i];
      if (node.is_module()) continue;
      if (!map && is_placeholder(node.tensor)) {
        fail("'", node.name,
             "' is offloaded: reload a dispatched model with load_checkpoint_and_dispatch");
      }
      if (!map && !node.tensor.is_meta()) placement[i] = node.tensor.device();
      const bool stays =
          node.is_buffer() && (!options_.offload_buffers || !weights_[node.owner].in_file);
      if (placement[i].is_disk() && stays) placement[i] = Placement::cpu();
    }
    Residency plan = plain_residency(tree_, std::move(placement));
    for (const int owner : tree_.owners()) {
      PendingWeight& weight = weights_[owner];
      if (!weight.is_encoded() || plan.placement[owner].is_disk()) continue;
      weight.decode_as(weight.visible_dtype(), tree_[owner].name);
    }
    assume_sizes(tree_, weights_);
    if (options_.pool) demand_as_placed(plan, tree_);
    return install(std::move(plan), /*dispatch=*/false);
  }

 private:
  [[nodiscard]] Residency plan_dispatch() {
    std::vector<int> replaced = tree_.owners();
    for (const int owner : replaced) {
      PendingWeight& weight = weights_[owner];
      weight.fixed =
          !weight.in_file && !weight.is_quantized_here && options_.offload_folder.empty();
    }
    std::erase_if(replaced, [&](int owner) { return !weights_[owner].is_new; });
    PlanRequest request{.device_map = options_.device_map,
                        .max_memory = options_.max_memory,
                        .no_split_module_classes = options_.no_split_module_classes,
                        .expert_modules = options_.expert_modules,
                        .min_window = options_.min_window,
                        .can_spill = !options_.offload_folder.empty()};
    plan_within(options_.pool, request);
    if (!options_.pool && (!options_.device_map.map() || !options_.max_memory.empty()))
      request.max_memory = budgets_or_default(options_.max_memory, memory_held_by(tree_, replaced));
    if (options_.ranks)
      share_weights(*options_.ranks, tree_, options_, weights_, request.max_memory);
    return plan_residency(tree_, weights_, options_.offload_buffers, std::move(request));
  }

  [[nodiscard]] LoadReport install(Residency plan, bool dispatch) {
    return Installer(tree_, std::move(weights_), std::move(plan),
                     {dispatch, options_.offload_folder, options_.progress, options_.pool, name_,
                      options_.multiply_on_cpu, options_.ranks})
        .install(std::move(report_));
  }

  const LoadOptions& options_;
  std::string name_;
  ModuleTree tree_;
  std::vector<PendingWeight> weights_;
  LoadReport report_;
};

}  // namespace bigtorch::detail
