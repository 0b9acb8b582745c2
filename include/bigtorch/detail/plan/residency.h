#pragma once

// A plan: where each tensor goes, and the exact bytes that each device will hold.

#include <algorithm>
#include <vector>

#include "bigtorch/detail/plan/layout.h"

namespace bigtorch::detail {

struct Residency {
  /// Where each tensor node is kept. Tied tensors agree.
  std::vector<Placement> placement{};
  Placement main{};
  /// The weights that may go through a window, in registration order.
  Costs streamed{};
  std::int64_t window = 0;
  /// Bytes that each reading thread may stage.
  std::int64_t staging = 0;
  /// All that the library holds on each device: weights, window, staging and scratch.
  DeviceBytes bytes{};
  MaxMemory budgets{};
  /// What it asks of a shared pool, and how it divides a pool of its own.
  Demands demands{};
  Layouts layouts{};

  void put(const ModuleTree& tree, int owner, Placement place) {
    for (const int i : tree.group(owner)) placement[i] = place;
  }
};

/// Puts each tie group on the fastest of its members' devices.
[[nodiscard]] inline std::vector<Placement> with_ties_together(const ModuleTree& tree,
                                                               std::vector<Placement> placement) {
  for (const int owner : tree.owners()) {
    for (const int i : tree.group(owner))
      placement[owner] = std::min(placement[owner], placement[i]);
    for (const int i : tree.group(owner)) placement[i] = placement[owner];
  }
  return placement;
}

/// A plan in which every tensor is simply where it is put, for a model that is not dispatched.
[[nodiscard]] inline Residency plain_residency(const ModuleTree& tree,
                                               std::vector<Placement> placement) {
  return {.placement = with_ties_together(tree, std::move(placement)), .staging = kChunkBytes};
}

/// Lets such a plan join a shared pool.
inline void demand_as_placed(Residency& plan, const ModuleTree& tree) {
  plan.demands[Placement::cpu()].stages = true;
  for (const int owner : tree.owners()) {
    if (plan.placement[owner].is_disk()) continue;
    Demand& demand = plan.demands[plan.placement[owner]];
    demand.fixed += tree[owner].bytes();
    demand.stages = true;
  }
}

/// The map that clean_device_map would make of one entry for each tensor.
[[nodiscard]] inline DeviceMap device_map_of(const ModuleTree& tree,
                                             const std::vector<Placement>& placement) {
  struct Below {
    int tensors = 0;
    const Placement* first = nullptr;
    bool agree = true;
  };
  std::vector<Below> below(tree.size());
  for (int i = tree.size() - 1; i > 0; --i) {
    if (!tree[i].is_module()) below[i] = {1, &placement[i]};
    if (below[i].tensors == 0) continue;
    Below& parent = below[tree[i].parent];
    parent.agree =
        parent.agree && below[i].agree && (parent.tensors == 0 || *parent.first == *below[i].first);
    parent.tensors += below[i].tensors;
    parent.first = below[i].first;
  }
  DeviceMap map;
  for (int i = 0; i < tree.size();) {
    const bool merges = !tree[i].is_module() || (below[i].agree && below[i].tensors > 1);
    if (merges) map.set(tree[i].name, *below[i].first);
    i = merges ? tree[i].end : i + 1;
  }
  return map;
}

}  // namespace bigtorch::detail
