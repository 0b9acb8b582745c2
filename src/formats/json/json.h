#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace bigtorch::detail {

struct JsonValue {
  enum class Kind : std::uint8_t { kObject, kArray, kString, kCount, kNull, kOther };

  Kind kind = Kind::kOther;
  std::string_view text{};
  /// A whole number from 0 to 2^63 - 1.
  std::int64_t count = 0;
};

/// The keys that lead to a value, with "" for an item of an array.
using JsonPath = std::vector<std::string>;

/// Visits each value in order, a container before its items, and builds no tree: memory does not
/// grow with the text. The top must be an object. Throws CheckpointError, naming `origin`.
void walk_json(std::string_view text, const std::string& origin,
               const std::function<void(const JsonPath&, const JsonValue&)>& visit);

/// The whole tree of a config file, under the limits of walk_json. Python writes NaN and Infinity
/// for floats, though they are not JSON, and they become null.
[[nodiscard]] nlohmann::json parse_python_json(std::string_view text, const std::string& origin);

/// Throws Error for a name that is not UTF-8.
[[nodiscard]] std::string dump_json(const nlohmann::json& json, int indent = -1);

[[nodiscard]] inline std::string json_string(const std::string& text) { return dump_json(text); }

}  // namespace bigtorch::detail
