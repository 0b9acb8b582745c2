#pragma once

#include <c10/util/Exception.h>

#include <cstdint>
#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "bigtorch/error.h"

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

/// The whole tree of a config file, under the limits of walk_json. See to_strict_json.
[[nodiscard]] nlohmann::json parse_python_json(std::string_view text, const std::string& origin);

/// Throws Error for any other value, where nlohmann_json would cast a float.
[[nodiscard]] std::int64_t json_int(const nlohmann::json& number);

/// Throws Error if the text nests too deep or has too many values for a tree to be built.
[[nodiscard]] nlohmann::json parse_bounded_json(std::string_view text);

/// Returns `read()`. Whatever that finds wrong with its JSON becomes a CheckpointError about
/// `what`.
template <class Read>
auto with_origin_in_errors(const std::string& what, const Read& read) {
  try {
    return read();
  } catch (const nlohmann::json::exception& error) {
    const std::string_view cause = error.what();
    fail<CheckpointError>(what, " is malformed: ", cause.substr(cause.find(']') + 2, 200));
  } catch (const c10::Error& error) {
    fail<CheckpointError>(what, ": ", error.what_without_backtrace());
  } catch (const CheckpointError&) {
    throw;
  } catch (const Error& error) {
    fail<CheckpointError>(what, ": ", error.what());
  }
}

/// Throws Error for a name that is not UTF-8.
[[nodiscard]] std::string dump_json(const nlohmann::json& json, int indent = -1);

[[nodiscard]] inline std::string json_string(const std::string& text) { return dump_json(text); }

}  // namespace bigtorch::detail
