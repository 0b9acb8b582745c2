#pragma once

#include <c10/core/Device.h>

#include <charconv>
#include <functional>
#include <optional>
#include <ostream>
#include <string>

#include "bigtorch/detail/core/accelerator.h"
#include "bigtorch/error.h"
#include "bigtorch/ordered_map.h"

namespace bigtorch {

/// Where a tensor lives: an index on the current accelerator, "cuda:1", "cpu", "disk", "meta" or a
/// torch::Device. Naming an accelerator needs no hardware; using it does.
class Placement {
 public:
  /// The kinds of place, in the order in which the planners fill them.
  enum class Kind : std::uint8_t { kAccelerator, kCpu, kDisk, kMeta };

  /// The CPU.
  Placement() = default;
  /// The GPU, or other accelerator, with this index, from 0 to 127.
  Placement(int index) : kind_(Kind::kAccelerator), index_(index) {
    if (index < 0 || index > kMaxIndex) detail::fail(index, " is not a device index");
  }
  /// A type of device, such as torch::kCPU. For an accelerator it means the current one.
  Placement(c10::DeviceType type) : Placement(c10::Device(type)) {}
  /// That device. An accelerator without an index means the current one.
  Placement(c10::Device device) {
    if (device.is_meta()) kind_ = Kind::kMeta;
    if (device.is_cpu() || device.is_meta()) return;
    kind_ = Kind::kAccelerator;
    type_ = device.type();
    index_ = detail::with_index(device).index();
  }
  /// Reads "cpu", "disk", "meta", an index or a name such as "cuda:1". Throws Error for other text.
  Placement(const char* name) : Placement(parse(name)) {}
  /// Reads the same names from a string.
  Placement(const std::string& name) : Placement(parse(name)) {}

  /// Host RAM.
  [[nodiscard]] static Placement cpu() { return {}; }
  /// The disk, from which a weight is read each time that it is used.
  [[nodiscard]] static Placement disk() {
    Placement result;
    result.kind_ = Kind::kDisk;
    return result;
  }

  /// Whether this is a GPU or another accelerator.
  [[nodiscard]] bool is_accelerator() const { return kind_ == Kind::kAccelerator; }
  /// Whether this is host RAM.
  [[nodiscard]] bool is_cpu() const { return kind_ == Kind::kCpu; }
  /// Whether this is the disk.
  [[nodiscard]] bool is_disk() const { return kind_ == Kind::kDisk; }
  /// Whether this is the meta device, whose tensors have no data.
  [[nodiscard]] bool is_meta() const { return kind_ == Kind::kMeta; }
  /// An accelerator's index, and 0 for any other place.
  [[nodiscard]] int index() const { return index_; }

  /// Returns LibTorch's device. Throws Error for "disk" and for an accelerator that this machine
  /// lacks.
  [[nodiscard]] c10::Device device() const {
    if (is_disk()) detail::fail("'disk' is not a device that can hold a tensor or compute");
    if (is_accelerator()) return detail::accelerator_device(index_, type_);
    return is_cpu() ? c10::kCPU : c10::kMeta;
  }

  /// Returns an accelerator's index as text, or "cpu", "disk" or "meta".
  [[nodiscard]] std::string str() const {
    if (is_accelerator()) return std::to_string(index_);
    if (is_disk()) return "disk";
    return is_cpu() ? "cpu" : "meta";
  }

  /// Compares kinds and indices, so 0 equals "cuda:0".
  friend bool operator==(const Placement& a, const Placement& b) {
    return a.kind_ == b.kind_ && a.index_ == b.index_;
  }
  /// Orders accelerators by index, and then the CPU, the disk and the meta device.
  friend bool operator<(const Placement& a, const Placement& b) {
    return std::pair(a.kind_, a.index_) < std::pair(b.kind_, b.index_);
  }
  /// Prints str().
  friend std::ostream& operator<<(std::ostream& out, const Placement& placement) {
    return out << placement.str();
  }

 private:
  static constexpr int kMaxIndex = 127;

  static Placement parse(const std::string& name) {
    if (name == "disk") return disk();
    int index = 0;
    const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), index);
    if (error == std::errc() && end == name.data() + name.size()) return index;
    try {
      return c10::Device(name);
    } catch (const c10::Error&) {
      detail::fail("'", name, "' is not a placement: use a GPU index, 'cuda:N', 'cpu' or 'disk'");
    }
  }

  Kind kind_ = Kind::kCpu;
  int index_ = 0;
  std::optional<c10::DeviceType> type_;
};

/// Gives a placement to each module or tensor, by name. "" is the whole model, and the longest name
/// that covers a tensor wins.
using DeviceMap = OrderedMap<std::string, Placement>;

}  // namespace bigtorch

/// @cond
template <>
struct std::hash<bigtorch::Placement> {
  std::size_t operator()(const bigtorch::Placement& placement) const noexcept {
    return placement.is_accelerator() ? placement.index() + 1 : 0;
  }
};
/// @endcond
