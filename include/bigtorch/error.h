#pragma once

#include <array>
#include <cstdint>
#include <cstdio>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

#include "bigtorch/detail/core/api.h"

namespace bigtorch {

/// The base of the library's own errors. Asking an offloaded weight for its data pointer throws
/// c10::Error.
class BIGTORCH_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A file is missing, damaged, or does not fit the model.
class BIGTORCH_API CheckpointError : public Error {
 public:
  using Error::Error;
};

/// The work does not fit in the memory or disk space allowed.
class BIGTORCH_API BudgetError : public Error {
 public:
  using Error::Error;
};

/// A progress callback returned false.
class BIGTORCH_API Cancelled : public Error {
 public:
  using Error::Error;
};

/// Escapes control characters, so that a name from a file cannot drive a terminal.
[[nodiscard]] inline std::string printable(std::string_view text) {
  std::string result;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const auto next = static_cast<unsigned char>(i + 1 < text.size() ? text[i + 1] : 0);
    const bool c1_control = byte == 0xC2 && next >= 0x80 && next < 0xA0;
    if (byte >= 0x20 && byte != 0x7F && !c1_control) {
      result += text[i];
      continue;
    }
    std::array<char, 8> escaped{};
    std::snprintf(escaped.data(), escaped.size(), "\\x%02x", c1_control ? next : byte);
    result += escaped.data();
    if (c1_control) ++i;
  }
  return result;
}

namespace detail {

template <class... Parts>
[[nodiscard]] std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  (stream << ... << parts);
  return stream.str();
}

template <class E = Error, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw E(printable(text(parts...)));
}

/// "a, b, c".
template <class Range>
[[nodiscard]] std::string join(const Range& names) {
  std::string result;
  for (const auto& name : names) result += (result.empty() ? "" : ", ") + std::string(name);
  return result;
}

/// "1,003,520".
[[nodiscard]] inline std::string grouped(std::int64_t number) {
  std::string digits = std::to_string(number);
  const int first = number < 0 ? 1 : 0;
  for (auto at = static_cast<int>(digits.size()) - 3; at > first; at -= 3)
    digits.insert(digits.begin() + at, ',');
  return digits;
}

}  // namespace detail
}  // namespace bigtorch
