#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <vector>

namespace bigtorch::detail {

/// The plain nodes that do the work of one that only Python can run, such as a wrapper around a
/// custom op. Nothing for any other node.
[[nodiscard]] std::optional<std::vector<nlohmann::json>> rewrite_node(const nlohmann::json& node);

}  // namespace bigtorch::detail
