#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "bigtorch/detail/core/api.h"
#include "bigtorch/detail/plan/resolve.h"
#include "bigtorch/module/ties.h"
#include "bigtorch/module/tree.h"
#include "bigtorch/ordered_map.h"
#include "bigtorch/placement.h"

namespace bigtorch {

/// Writes the JSON that Python's accelerate takes as a device map.
[[nodiscard]] BIGTORCH_API std::string to_json(const DeviceMap& device_map);
/// Reads a device map from accelerate's JSON.
[[nodiscard]] BIGTORCH_API DeviceMap device_map_from_json(std::string_view json);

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
