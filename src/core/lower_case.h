#pragma once

#include <cctype>
#include <string>
#include <string_view>

namespace bigtorch::detail {

[[nodiscard]] inline std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

}  // namespace bigtorch::detail
