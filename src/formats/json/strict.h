#pragma once

#include <algorithm>
#include <string>
#include <string_view>

namespace bigtorch::detail {

/// Python writes NaN and Infinity for floats, though they are not JSON. This makes each a null.
[[nodiscard]] inline std::string to_strict_json(std::string_view text) {
  std::string strict;
  for (bool in_string = false; !text.empty();) {
    std::size_t length = 0;
    for (const std::string_view word : {"-Infinity", "Infinity", "NaN"}) {
      if (!in_string && text.starts_with(word)) length = word.size();
    }
    if (text[0] == '"') in_string = !in_string;
    const std::string_view next = text.substr(0, text[0] == '\\' ? 2 : 1);
    strict += length > 0 ? std::string_view("null") : next;
    text.remove_prefix(std::max(length, next.size()));
  }
  return strict;
}

}  // namespace bigtorch::detail
