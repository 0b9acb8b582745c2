#pragma once

// An archive states its conditions on shapes as Python text: sizes as sympy writes them, such as
// "Mul(Integer(2), Symbol('s0', integer=True))", and guards such as "L['x'].size()[0] % 2 == 0".
// They are parsed here, and can only compute numbers.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "exported/arithmetic.h"

namespace bigtorch::detail {

/// The value of each variable, if it is known yet.
using Variables = std::vector<std::optional<std::int64_t>>;

class Expression {
 public:
  /// Gives a variable its index. The two above have the names "s0" and "L.x.size().0".
  using Resolve = std::function<std::size_t(const std::string& name)>;

  /// Throws Error for text that is anything but arithmetic.
  Expression(std::string_view text, const Resolve& resolve);

  /// Nothing, if one of its variables is unknown.
  [[nodiscard]] std::optional<c10::IValue> evaluate(const Variables& variables) const;

  [[nodiscard]] bool is_variable() const { return steps_.size() == 1 && steps_[0].variable; }

  /// Each one once.
  [[nodiscard]] std::vector<std::size_t> variables() const;

 private:
  class Parser;

  /// A function of the last `operands` values, or else a variable, or else a constant.
  struct Step {
    const Arithmetic* function = nullptr;
    std::size_t operands = 0;
    std::optional<std::size_t> variable{};
    c10::IValue constant{};
  };

  /// In postfix order.
  std::vector<Step> steps_;
};

}  // namespace bigtorch::detail
