#pragma once

// Python's arithmetic on ints, floats and bools, with which a graph computes its shapes.

#include <ATen/core/ivalue.h>

#include <string_view>

namespace bigtorch::detail {

using Numbers = c10::ArrayRef<c10::IValue>;

struct Arithmetic {
  /// Each name that a graph, a guard or sympy has for it, between spaces.
  std::string_view names;
  std::size_t least_operands;
  std::size_t most_operands;
  /// Throws Error where Python would, and where an int needs more than 64 bits.
  c10::IValue (*apply)(Numbers operands);
};

/// For a name such as "_operator.add", "torch.sym_max", "Mul" or "//". Null if there is none.
/// Throws Error if it takes another number of operands.
[[nodiscard]] const Arithmetic* find_arithmetic(std::string_view name, std::size_t operands);

/// Python's bool() and float().
[[nodiscard]] bool is_true(const c10::IValue& number);
[[nodiscard]] double real_of(const c10::IValue& number);

}  // namespace bigtorch::detail
