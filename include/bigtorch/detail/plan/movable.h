#pragma once

// Turns a plan in which each weight has its place for good into one in which places follow use.

#include <algorithm>
#include <vector>

#include "bigtorch/detail/plan/residency.h"

namespace bigtorch::detail {

/// The records of a weight that can move take more memory than this.
inline constexpr std::int64_t kTinyBytes = 512;

/// Small weights cost more to intercept than to keep, so they stay ordinary tensors if together
/// they are a small part of the model and of its budgets. Failing that, the vectors among them may.
/// Tiny ones always do, unless other models may need their room.
inline void leave_out_small(Costs& resident, const ModuleTree& tree, std::int64_t limit,
                            bool shares_pool) {
  const auto is_small = [](const WeightCost& cost) {
    return cost.bytes <= kSmallBytes && cost.use != Use::kExpert && !cost.shares;
  };
  const auto is_vector = [&](const WeightCost& cost) {
    return is_small(cost) && tree[cost.node].sizes.size() < 2;
  };
  const bool all = bytes_where(resident, is_small) <= limit;
  const bool vectors = bytes_where(resident, is_vector) <= limit;
  std::erase_if(resident, [&](const WeightCost& cost) {
    return is_small(cost) &&
           (all || (vectors && is_vector(cost)) || (!shares_pool && cost.bytes <= kTinyBytes));
  });
}

/// For the "auto" strategy. `free_to_move` are the weights that can be read again, in the order
/// of their nodes. In a shared pool they are all put on disk, since the room that they start in is
/// only known once the model joins.
inline void make_movable(Residency& plan, const ModuleTree& tree, Costs free_to_move,
                         bool shares_pool) {
  std::vector<bool> is_movable(tree.size());
  for (const WeightCost& cost : free_to_move) is_movable[cost.node] = true;
  const std::int64_t limit =
      std::min(total_bytes(free_to_move), tightest_budget(plan.budgets)) / 16;
  // A model may write to its buffers, and cuDNN wants a recurrent layer's weights in one block.
  std::erase_if(free_to_move, [&](const WeightCost& cost) {
    return plan.placement[cost.node] != cost.device || tree[cost.node].is_buffer() ||
           (cost.device.is_accelerator() && is_recurrent(tree, cost.node));
  });
  leave_out_small(free_to_move, tree, limit, shares_pool);
  const auto added =
      plan.streamed.insert(plan.streamed.end(), free_to_move.begin(), free_to_move.end());
  std::ranges::inplace_merge(plan.streamed, added, {}, &WeightCost::node);

  for (auto& [device, layout] : plan.layouts) {
    if (!plan.budgets.contains(device)) continue;
    layout.residents = layout.scratch - plan.demands[device].scratch;
    layout.scratch -= layout.residents;
  }
  for (WeightCost& cost : plan.streamed) {
    const Placement place = plan.placement[cost.node];
    cost.follows_use = true;
    cost.is_movable = is_movable[cost.node];
    if (!cost.is_movable || place.is_disk()) continue;
    const std::int64_t bytes = place == cost.device ? cost.bytes : tree[cost.node].bytes();
    plan.demands[place].fixed -= bytes;
    plan.layouts[place].residents += bytes;
    if (shares_pool) plan.put(tree, cost.node, Placement::disk());
  }
}

/// For a map or one of accelerate's strategies. The ranks' shares are kept as resident rows of
/// streamed weights, and so must be movable. All else stays where it was put.
inline void make_shares_movable(Residency& plan, const ModuleTree& tree, Costs free_to_move,
                                bool shares_pool) {
  std::erase_if(free_to_move, [&](const WeightCost& cost) {
    return !cost.shares || plan.placement[cost.node].is_disk();
  });
  if (free_to_move.empty()) return;
  make_movable(plan, tree, std::move(free_to_move), shares_pool);
  for (WeightCost& cost : plan.streamed) cost.follows_use = cost.is_movable;
}

/// For cpu_offload and disk_offload into a shared pool.
inline void let_offloaded_stay(Residency& plan) {
  for (WeightCost& cost : plan.streamed)
    cost.follows_use = plan.placement[cost.node] != cost.device;
}

}  // namespace bigtorch::detail
