#pragma once

// Dotted names, which always match by whole component.

#include <algorithm>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

namespace bigtorch::detail {

[[nodiscard]] inline std::string child_name(const std::string& parent, const std::string& name) {
  return parent.empty() ? name : parent + "." + name;
}

[[nodiscard]] inline std::string_view parent_name(std::string_view name) {
  const auto dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

/// The key of a tensor in the same module as `key`.
[[nodiscard]] inline std::string key_beside(const std::string& key, const std::string& own_name) {
  return child_name(std::string(parent_name(key)), own_name);
}

[[nodiscard]] inline std::string_view last_component(std::string_view name) {
  return name.substr(name.rfind('.') + 1);
}

/// Whether `name` is `prefix` or lies under it.
[[nodiscard]] inline bool is_within(std::string_view name, std::string_view prefix) {
  return prefix.empty() ||
         (name.starts_with(prefix) && (name.size() == prefix.size() || name[prefix.size()] == '.'));
}

/// Whether `part` is a run of whole components of `name`.
[[nodiscard]] inline bool has_components(const std::string& name, const std::string& part) {
  return ("." + name + ".").find("." + part + ".") != std::string::npos;
}

[[nodiscard]] inline std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

/// This is a function because g++ 12 crashes on a list of strings as a field's default, when the
/// struct is initialised inside a template.
[[nodiscard]] inline std::vector<std::string> default_expert_modules() { return {"experts"}; }

}  // namespace bigtorch::detail
