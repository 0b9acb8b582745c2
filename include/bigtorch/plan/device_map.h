#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "bigtorch/detail/core/api.h"
#include "bigtorch/module/ties.h"
#include "bigtorch/module/tree.h"
#include "bigtorch/ordered_map.h"
#include "bigtorch/placement.h"

namespace bigtorch {

/// Module or tensor name to placement. "" is the whole model; the longest name wins.
using DeviceMap = OrderedMap<std::string, Placement>;

/// The JSON that Python accelerate takes as a device map.
[[nodiscard]] BIGTORCH_API std::string to_json(const DeviceMap& device_map);
[[nodiscard]] BIGTORCH_API DeviceMap device_map_from_json(std::string_view json);

namespace detail {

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

}  // namespace detail

/// Throws unless every tensor is placed and every key names something.
inline void check_device_map(ModuleRef model, const DeviceMap& device_map) {
  (void)detail::resolve(ModuleTree(model), device_map);
}

/// Throws if the map puts the members of a group in different places.
inline void check_tied_parameters_on_same_device(const TiedGroups& tied_params,
                                                 const DeviceMap& device_map) {
  for (const auto& group : tied_params) {
    for (const auto& name : group) {
      const Placement* first = detail::find_placement(device_map, group[0]);
      const Placement* placement = detail::find_placement(device_map, name);
      if (placement == nullptr) detail::fail("the device map gives no device to: ", name);
      if (*placement == *first) continue;
      detail::fail("'", group[0], "' and '", name, "' are tied, but the device map puts them on ",
                   *first, " and ", *placement);
    }
  }
}

/// Replaces the entries under a module by one, where they agree.
[[nodiscard]] inline DeviceMap clean_device_map(const DeviceMap& device_map) {
  struct Below {
    Placement placement;
    int count = 0;
    bool agree = true;
  };
  const auto for_each_prefix = [](std::string_view name, const auto& visit) {
    for (; !name.empty(); name = detail::parent_name(name)) visit(name);
    visit(name);
  };
  std::unordered_map<std::string_view, Below> below;
  for (const auto& entry : device_map) {
    for_each_prefix(entry.first, [&](std::string_view prefix) {
      Below& summary = below.try_emplace(prefix, Below{entry.second}).first->second;
      summary.agree = summary.agree && summary.placement == entry.second;
      ++summary.count;
    });
  }
  DeviceMap result;
  for (const auto& [name, placement] : device_map) {
    std::string_view shortest = name;
    for_each_prefix(name, [&](std::string_view prefix) {
      if (const Below& summary = below[prefix]; summary.agree && summary.count > 1)
        shortest = prefix;
    });
    result.set(std::string(shortest), placement);
  }
  return result;
}

}  // namespace bigtorch
