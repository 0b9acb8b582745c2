#pragma once

#include <optional>
#include <string>

#include "bigtorch/plan/device_map.h"

namespace bigtorch {

/// A DeviceMap, or the name of a way to make one.
class DeviceMapOption {
 public:
  enum class Strategy : std::uint8_t {
    /// A fixed resident set, with the streamed weights spread evenly along the order of use.
    kAuto,
    /// These three give accelerate's maps.
    kSequential,
    kBalanced,
    kBalancedLow0,
  };

  DeviceMapOption() = default;
  DeviceMapOption(DeviceMap map) : map_(std::move(map)) {}
  DeviceMapOption(std::initializer_list<DeviceMap::value_type> items) : map_(DeviceMap(items)) {}
  DeviceMapOption(const char* name) : DeviceMapOption(std::string(name)) {}
  DeviceMapOption(const std::string& name) {
    if (name == "sequential") {
      strategy_ = Strategy::kSequential;
    } else if (name == "balanced") {
      strategy_ = Strategy::kBalanced;
    } else if (name == "balanced_low_0") {
      strategy_ = Strategy::kBalancedLow0;
    } else if (name != "auto") {
      detail::fail("'", name,
                   "' is not a strategy: use auto, sequential, balanced or balanced_low_0");
    }
  }

  [[nodiscard]] const std::optional<DeviceMap>& map() const { return map_; }
  [[nodiscard]] Strategy strategy() const { return strategy_; }

 private:
  std::optional<DeviceMap> map_;
  Strategy strategy_ = Strategy::kAuto;
};

}  // namespace bigtorch
