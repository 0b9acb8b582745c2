#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace bigtorch::detail {

/// The names of a program's flattened arguments and results, fixed values included.
struct LeafNames {
  /// `module` is the archive's "graph_module".
  explicit LeafNames(const nlohmann::json& module);

  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
};

}  // namespace bigtorch::detail
