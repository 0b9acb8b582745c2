#pragma once

#include <optional>
#include <string>

#include "bigtorch/plan/device_map.h"

namespace bigtorch {

/// A DeviceMap, or the name of a way to make one.
class DeviceMapOption {
 public:
  /// The ways to make a map.
  enum class Strategy : std::uint8_t {
    /// The library's own. It places each tensor by itself, and if the model does not fit, the
    /// weights that are used most come to stay in memory.
    kAuto,
    /// The map of infer_auto_device_map, which fills the GPUs in order.
    kSequential,
    /// The map of accelerate that spreads the model evenly over the GPUs.
    kBalanced,
    /// The balanced map that leaves GPU 0 as empty as possible.
    kBalancedLow0,
  };

  /// The strategy "auto".
  DeviceMapOption() = default;
  /// This map, which is obeyed.
  DeviceMapOption(DeviceMap map) : map_(std::move(map)) {}
  /// A map in braces, such as `{{"", 0}, {"head", "disk"}}`.
  DeviceMapOption(std::initializer_list<DeviceMap::value_type> items) : map_(DeviceMap(items)) {}
  /// The strategy "auto", "sequential", "balanced" or "balanced_low_0". Throws Error for other
  /// text.
  DeviceMapOption(const char* name) : DeviceMapOption(std::string(name)) {}
  /// Reads the same names from a string.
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

  /// The map, if one was given.
  [[nodiscard]] const std::optional<DeviceMap>& map() const { return map_; }
  /// The strategy, which counts only if no map was given.
  [[nodiscard]] Strategy strategy() const { return strategy_; }

 private:
  std::optional<DeviceMap> map_;
  Strategy strategy_ = Strategy::kAuto;
};

}  // namespace bigtorch
