#pragma once

// Reads the arguments of a graph's nodes from their JSON.

#include <nlohmann/json.hpp>
#include <unordered_map>

#include "exported/graph.h"

namespace bigtorch::detail {

/// The one member of an object such as {"as_int": 3}, which is how the schema writes a union.
struct Tagged {
  explicit Tagged(const nlohmann::json& object);
  const std::string& tag;
  const nlohmann::json& value;
};

/// The name of the value that an argument refers to, or null for a constant or a list.
[[nodiscard]] const std::string* value_name(const nlohmann::json& argument);

/// The items of a list argument, each as an argument of its own. Nothing for any other argument.
[[nodiscard]] std::optional<std::vector<nlohmann::json>> list_items(const nlohmann::json& argument);

/// The values that one graph has defined so far.
struct GraphScope {
  std::unordered_map<std::string, SlotIndex> slots{};
  /// Its "tensor_values".
  const nlohmann::json* tensors = nullptr;
  /// The type of the device that the program was exported on.
  std::string device{};

  /// For an argument that no schema describes.
  [[nodiscard]] Operand operand(const nlohmann::json& argument) const;

  /// Makes the conversions that Python makes, such as from an int to a float. `length` is that of a
  /// list for which one number may stand. Throws Error if the argument has another type.
  [[nodiscard]] Operand operand(const nlohmann::json& argument, c10::TypePtr type,
                                std::optional<std::int32_t> length = std::nullopt) const;

  /// One for each argument of the schema, from a node's "inputs" and the schema's defaults.
  [[nodiscard]] std::vector<Operand> operands(const nlohmann::json& inputs,
                                              const c10::FunctionSchema& schema) const;
};

}  // namespace bigtorch::detail
