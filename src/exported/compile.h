#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <unordered_map>

#include "exported/aliases.h"
#include "exported/graph.h"

namespace bigtorch::detail {

/// A time is a count of the nodes that came before.
struct PythonModule {
  std::string class_name{};
  std::size_t first_time = 0;
};

struct InputUse {
  std::size_t first_time = 0;
  /// The paths of the modules whose own ops take it.
  std::set<std::string> modules{};
};

/// Code, and what was learnt on the way that only opening needs.
struct Compiled {
  Code code{};
  AliasGroups aliases{};
  /// The modules that the graph calls, by their paths.
  std::unordered_map<std::string, PythonModule> modules{};
  /// The inputs that some node takes.
  std::unordered_map<SlotIndex, InputUse> uses{};
};

/// Throws Error, naming the op, for a graph that cannot be run. `device` is the type of the device
/// that the program was exported on.
[[nodiscard]] Compiled compile_graph(const nlohmann::json& graph, const std::string& device);

}  // namespace bigtorch::detail
