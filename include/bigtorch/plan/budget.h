#pragma once

#include <algorithm>
#include <charconv>
#include <cmath>
#include <concepts>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "bigtorch/detail/core/strings.h"
#include "bigtorch/detail/core/system.h"
#include "bigtorch/ordered_map.h"
#include "bigtorch/placement.h"

namespace bigtorch {

/// Reads a size such as "300", "10GB", "1.5 gb" or "2GiB". Units mean bytes, never bits, in any
/// letter case. Throws Error for other text, including the ambiguous "500M".
[[nodiscard]] inline std::int64_t convert_file_size_to_int(std::string_view size) {
  size = detail::trim(size);
  double number = -1;
  const char* end = std::from_chars(size.data(), size.data() + size.size(), number).ptr;
  const std::string_view digits(size.data(), end - size.data());
  const std::string unit = detail::upper_case(detail::trim(size.substr(digits.size())));
  if (number >= 0 && unit.size() == 1 && unit != "B" && detail::bytes_in_unit(unit + "B") > 0) {
    detail::fail("the size '", size, "' is ambiguous: write ", digits, unit, "B or ", digits, unit,
                 "iB");
  }
  const double unit_bytes = detail::bytes_in_unit(unit);
  const double bytes = number * unit_bytes;
  if (!(number >= 0 && unit_bytes > 0 && bytes < 0x1p62)) {
    detail::fail("'", size, "' is not a size: write bytes, or a number and a unit such as 1.5GB");
  }
  // 4.1 is a little less than 4.1 as a double; that must not cost a byte.
  return static_cast<std::int64_t>(bytes + 1e-3);
}

/// A number of bytes, or a string such as "20GiB".
class ByteSize {
 public:
  /// A number of bytes. Throws Error if it is negative or NaN.
  template <class T>
  requires std::is_arithmetic_v<T> ByteSize(T bytes) {
    const auto wide = static_cast<long double>(bytes);
    if (std::isnan(wide) || wide < 0) detail::fail(bytes, " is not a size");
    bytes_ = static_cast<std::int64_t>(std::min(wide, 0x1p62L));
  }
  /// Reads the text as convert_file_size_to_int does.
  ByteSize(const char* size) : bytes_(convert_file_size_to_int(size)) {}
  /// Reads the text as convert_file_size_to_int does.
  ByteSize(const std::string& size) : bytes_(convert_file_size_to_int(size)) {}

  /// The number of bytes.
  operator std::int64_t() const { return bytes_; }

 private:
  std::int64_t bytes_ = 0;
};

/// Bytes allowed on each device.
using MaxMemory = OrderedMap<Placement, ByteSize>;

/// Reads budgets from text such as "0=10GiB,cpu=300".
[[nodiscard]] inline MaxMemory parse_max_memory(std::string_view text) {
  MaxMemory result;
  while (!detail::trim(text).empty()) {
    const std::string_view item = text.substr(0, text.find(','));
    text.remove_prefix(std::min(item.size() + 1, text.size()));
    const auto equals = item.find('=');
    if (equals == std::string_view::npos) {
      detail::fail("'", item, "' is not a budget: write DEVICE=SIZE, as in 0=10GiB,cpu=2GB");
    }
    const Placement device(std::string(detail::trim(item.substr(0, equals))));
    if (!result.set(device, convert_file_size_to_int(item.substr(equals + 1)))) {
      detail::fail("device ", device, " has two budgets");
    }
  }
  return result;
}

/// Returns the budgets in the order GPUs, CPU, disk. With none given, it returns what is free now
/// on each device, within any cgroup limit. A GPU that cannot be opened is left out, and so is the
/// CPU if an integrated GPU uses its RAM.
[[nodiscard]] inline MaxMemory get_max_memory(const MaxMemory& max_memory = {}) {
  MaxMemory result;
  if (max_memory.empty()) {
    bool has_counted_ram = false;
    for (int i = 0; i < detail::accelerator_count(); ++i) {
      const std::optional<detail::DeviceMemory> memory = detail::device_memory(i);
      if (!memory) continue;
      result.set(i, memory->free);
      has_counted_ram = has_counted_ram || memory->is_host_memory;
    }
    if (!has_counted_ram) result.set(Placement::cpu(), detail::available_ram());
    return result;
  }
  std::vector<MaxMemory::value_type> items(max_memory.begin(), max_memory.end());
  std::sort(items.begin(), items.end(),
            [](const auto& a, const auto& b) { return a.first < b.first; });
  for (const auto& [device, bytes] : items) {
    if (device.is_meta()) detail::fail("the meta device takes no budget");
    result.set(device, bytes);
  }
  return result;
}

}  // namespace bigtorch
