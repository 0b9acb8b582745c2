#include "bigtorch/plan/device_map.h"

#include "formats/json/json.h"

namespace bigtorch {

std::string to_json(const DeviceMap& device_map) {
  std::string items;
  for (const auto& [name, placement] : device_map) {
    items += (items.empty() ? "" : ", ") + detail::json_string(name) + ": ";
    items += placement.is_accelerator() ? placement.str() : detail::json_string(placement.str());
  }
  return "{" + items + "}";
}

DeviceMap device_map_from_json(std::string_view json) {
  using Kind = detail::JsonValue::Kind;
  DeviceMap map;
  detail::walk_json(
      json, "the device map", [&](const detail::JsonPath& path, const detail::JsonValue& value) {
        if (value.kind != Kind::kCount && value.kind != Kind::kString)
          detail::fail("the device map gives '", path[0], "' no GPU index or device name");
        const std::string placement =
            value.kind == Kind::kCount ? std::to_string(value.count) : std::string(value.text);
        if (!map.set(path[0], placement))
          detail::fail("the device map names '", path[0], "' twice");
      });
  return map;
}

}  // namespace bigtorch
