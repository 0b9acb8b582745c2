#pragma once

// Helpers for reading text that a user typed.

#include <algorithm>
#include <cctype>
#include <string>
#include <string_view>

namespace bigtorch::detail {

[[nodiscard]] inline std::string_view trim(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
}

[[nodiscard]] inline std::string upper_case(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  return result;
}

[[nodiscard]] inline std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

/// Zero for an unknown unit.
[[nodiscard]] inline double bytes_in_unit(const std::string& unit) {
  if (unit.empty() || unit == "B") return 1;
  const auto power = std::string_view("KMGTP").find(unit[0]);
  const bool binary = unit.substr(1) == "IB";
  if (power == std::string_view::npos || (!binary && unit.substr(1) != "B")) return 0;
  double bytes = 1;
  for (std::size_t i = 0; i <= power; ++i) bytes *= binary ? 1024 : 1000;
  return bytes;
}

}  // namespace bigtorch::detail
