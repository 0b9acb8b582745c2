#pragma once

// Patterns for tensor names, in which `*` matches any text.

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "bigtorch/error.h"

namespace bigtorch::detail {

/// The text that each `*` matched.
using Captures = std::vector<std::string_view>;

/// Each `*` but the last takes as little as it can, so that time is linear in the name.
[[nodiscard]] inline std::optional<Captures> match_pattern(std::string_view pattern,
                                                           std::string_view name) {
  auto star = pattern.find('*');
  if (star == std::string_view::npos)
    return pattern == name ? std::optional(Captures{}) : std::nullopt;
  if (!name.starts_with(pattern.substr(0, star))) return std::nullopt;
  name.remove_prefix(star);
  Captures captures;
  while (star != std::string_view::npos) {
    pattern.remove_prefix(star + 1);
    star = pattern.find('*');
    const std::string_view literal = pattern.substr(0, star);
    const bool last = star == std::string_view::npos;
    const auto at = last ? name.rfind(literal) : name.find(literal);
    if (at == std::string_view::npos || (last && !name.ends_with(literal))) return std::nullopt;
    captures.push_back(name.substr(0, at));
    name.remove_prefix(at + literal.size());
  }
  return captures;
}

[[nodiscard]] inline bool matches_any(const std::vector<std::string>& patterns,
                                      std::string_view name) {
  return std::any_of(patterns.begin(), patterns.end(), [&](const std::string& pattern) {
    return match_pattern(pattern, name).has_value();
  });
}

/// Replaces each `*` by the next capture.
[[nodiscard]] inline std::string fill_pattern(const std::string& pattern,
                                              const Captures& captures) {
  std::string name;
  auto capture = captures.begin();
  for (const char letter : pattern) {
    if (letter != '*') {
      name += letter;
    } else if (capture != captures.end()) {
      name += *capture++;
    } else {
      fail("the pattern '", pattern, "' has more '*' than the one it is matched with");
    }
  }
  return name;
}

}  // namespace bigtorch::detail
