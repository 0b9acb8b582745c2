#pragma once

#include <array>
#include <charconv>
#include <cstdlib>
#include <optional>
#include <string>
#include <vector>

#include "bigtorch/detail/core/strings.h"
#include "bigtorch/error.h"

namespace bigtorch {

/// A name and a value for patch_environment.
struct EnvironmentVariable {
  /// The value is text or a number.
  template <class Value>
  EnvironmentVariable(std::string_view name, const Value& value) : name(detail::upper_case(name)) {
    if constexpr (std::is_floating_point_v<Value>) {
      std::array<char, 64> digits{};
      this->value.assign(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
    } else {
      this->value = detail::text(value);
    }
  }

  /// The name, in upper case.
  std::string name;
  /// The value, as text.
  std::string value;
};

/// Sets variables, under upper-case names, and restores them when it ends. As with setenv, no other
/// thread may use the environment meanwhile.
class EnvironmentGuard {
 public:
  /// Does what patch_environment does.
  EnvironmentGuard(std::initializer_list<EnvironmentVariable> variables) {
    for (const auto& [name, value] : variables) {
      if (name.empty() || name.find('=') != std::string::npos)
        detail::fail("'", name, "' cannot name a variable");
    }
    for (const auto& [name, value] : variables) {
      const char* old = std::getenv(name.c_str());
      before_.emplace_back(name, old == nullptr ? std::nullopt : std::optional<std::string>(old));
      setenv(name.c_str(), value.c_str(), 1);
    }
  }

  ~EnvironmentGuard() {
    for (; !before_.empty(); before_.pop_back()) {
      const auto& [name, value] = before_.back();
      if (value) {
        setenv(name.c_str(), value->c_str(), 1);
      } else {
        unsetenv(name.c_str());
      }
    }
  }

  EnvironmentGuard(const EnvironmentGuard&) = delete;
  EnvironmentGuard& operator=(const EnvironmentGuard&) = delete;

 private:
  std::vector<std::pair<std::string, std::optional<std::string>>> before_;
};

/// Sets the variables for as long as the returned guard lives. Throws Error for a name that is
/// empty or has "=" in it.
[[nodiscard]] inline EnvironmentGuard patch_environment(
    std::initializer_list<EnvironmentVariable> variables) {
  return variables;
}

}  // namespace bigtorch
