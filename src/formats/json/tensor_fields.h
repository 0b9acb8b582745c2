#pragma once

// The JSON objects that describe tensors, which three of the formats have.

#include <map>
#include <optional>
#include <string>

#include "formats/formats.h"
#include "formats/json/json.h"

namespace bigtorch::detail {

struct TensorFields {
  std::string name{};
  std::map<std::string, std::string> texts{};
  /// A lone number is a list of one, under "#" and its key.
  std::map<std::string, Shape> lists{};
};

/// Takes in a value that lies `depth` keys below the object.
inline void add_field(TensorFields& fields, const JsonPath& path, std::size_t depth,
                      const JsonValue& value, const std::string& origin) {
  using Kind = JsonValue::Kind;
  const std::string& key = path[path.size() - depth];
  bool valid = fields.texts.size() + fields.lists.size() < 16;
  if (depth == 1 && value.kind == Kind::kString) {
    valid = valid && fields.texts.emplace(key, value.text).second;
  } else if (depth == 1 && value.kind == Kind::kArray) {
    valid = valid && fields.lists.emplace(key, Shape()).second;
  } else if (depth == 1 && value.kind == Kind::kCount) {
    valid = valid && fields.lists.emplace("#" + key, Shape{value.count}).second;
  } else if (const auto list = fields.lists.find(key); depth == 2 && list != fields.lists.end()) {
    valid = value.kind == Kind::kCount && list->second.size() < kMostDims;
    list->second.push_back(value.count);
  } else {
    valid = depth == 1 && value.kind != Kind::kObject;
  }
  if (!valid)
    fail<CheckpointError>(origin, " has a malformed or repeated '", key, "' for '", fields.name,
                          "'");
}

template <class Map>
[[nodiscard]] const auto& required(const Map& map, std::string_view key, const TensorFields& fields,
                                   const std::string& origin) {
  const auto found = map.find(std::string(key));
  if (found == map.end())
    fail<CheckpointError>(origin, " gives no '", key, "' for '", fields.name, "'");
  return found->second;
}

[[nodiscard]] inline at::ScalarType required_dtype(const TensorFields& fields, Spelling spelling,
                                                   const std::string& origin) {
  const std::string& name = required(fields.texts, "dtype", fields, origin);
  const auto dtype = find_dtype(spelling, name);
  if (!dtype)
    fail<CheckpointError>(origin, " stores '", fields.name, "' as ", name,
                          ", a dtype that this LibTorch lacks");
  return *dtype;
}

/// Refuses a shape whose size could overflow.
inline void check_shape(const Shape& sizes, const std::string& name, const std::string& origin) {
  if (checked_extent(sizes, Shape(sizes.size(), 0))) return;
  fail<CheckpointError>(origin, " gives '", name, "' the absurd shape ", at::IntArrayRef(sizes));
}

/// Calls `finish` for each object at `depth` whose path `selects` accepts; other values go to
/// `other`.
template <class Select, class Finish, class Other>
void walk_tensors(std::string_view text, const std::string& origin, std::size_t depth,
                  const Select& selects, const Finish& finish, const Other& other) {
  std::optional<TensorFields> current;
  std::size_t count = 0;
  walk_json(text, origin, [&](const JsonPath& path, const JsonValue& value) {
    if (current && path.size() > depth)
      return add_field(*current, path, path.size() - depth, value, origin);
    if (current) finish(*std::exchange(current, std::nullopt));
    if (path.size() != depth || value.kind != JsonValue::Kind::kObject || !selects(path))
      return other(path, value);
    check_tensor_count(++count, origin);
    current = TensorFields{.name = path.back()};
  });
  if (current) finish(*current);
}

}  // namespace bigtorch::detail
