#pragma once

// Looks names up in a device map.

#include <string>
#include <unordered_set>
#include <vector>

#include "bigtorch/module/tree.h"
#include "bigtorch/placement.h"

namespace bigtorch::detail {

[[nodiscard]] inline const Placement* find_placement(const DeviceMap& map, std::string_view name) {
  for (;; name = parent_name(name)) {
    if (const Placement* placement = map.find(std::string(name))) return placement;
    if (name.empty()) return nullptr;
  }
}

/// The placement of each tensor node. Throws for a key that names nothing, or an unplaced tensor.
[[nodiscard]] inline std::vector<Placement> resolve(const ModuleTree& tree, const DeviceMap& map) {
  std::vector<const Placement*> found(tree.size());
  std::unordered_set<std::string_view> used;
  std::vector<Placement> result(tree.size());
  std::vector<std::string_view> unplaced;
  for (int i = 0; i < tree.size(); ++i) {
    found[i] = map.find(tree[i].name);
    if (found[i] != nullptr) used.insert(tree[i].name);
    if (found[i] == nullptr && i > 0) found[i] = found[tree[i].parent];
    if (found[i] != nullptr) result[i] = *found[i];
    if (found[i] == nullptr && !tree[i].is_module()) unplaced.emplace_back(tree[i].name);
  }
  for (const auto& [name, placement] : map) {
    if (placement.is_meta()) fail("the device map puts '", name, "' on the meta device");
    if (used.contains(name)) continue;
    fail("the device map names '", name, "', which is not in the model; the nearest name is '",
         tree.nearest_name(name), "'");
  }
  if (!unplaced.empty()) fail("the device map gives no device to: ", join(unplaced));
  return result;
}

}  // namespace bigtorch::detail
