#include "exported/arithmetic.h"

#include <array>
#include <cmath>
#include <functional>

#include "bigtorch/error.h"

namespace bigtorch::detail {
namespace {

using c10::IValue;

std::int64_t whole_of(const IValue& number) {
  if (number.isBool()) return number.toBool() ? 1 : 0;
  if (!number.isInt()) fail("a shape is computed from a ", number.tagKind(), " in place of an int");
  return number.toInt();
}

bool any_real(Numbers x) {
  return std::any_of(x.begin(), x.end(), [](const IValue& number) { return number.isDouble(); });
}

void require_64_bits(bool fits) {
  if (!fits) fail("the arithmetic of shapes overflows 64 bits");
}

IValue to_whole(double value) {
  require_64_bits(std::abs(value) < 0x1p63);
  return static_cast<std::int64_t>(value);
}

IValue sum_of_two(const IValue& a, const IValue& b) {
  if (a.isDouble() || b.isDouble()) return real_of(a) + real_of(b);
  std::int64_t sum = 0;
  require_64_bits(!__builtin_add_overflow(whole_of(a), whole_of(b), &sum));
  return sum;
}

IValue product_of_two(const IValue& a, const IValue& b) {
  if (a.isDouble() || b.isDouble()) return real_of(a) * real_of(b);
  std::int64_t product = 0;
  require_64_bits(!__builtin_mul_overflow(whole_of(a), whole_of(b), &product));
  return product;
}

IValue negative_of(const IValue& a) { return product_of_two(a, -1); }

template <class Compare>
IValue compare_numbers(Numbers x) {
  return any_real(x) ? Compare()(real_of(x[0]), real_of(x[1]))
                     : Compare()(whole_of(x[0]), whole_of(x[1]));
}

/// A float among the operands makes the result one, as in torch.sym_max.
template <class Compare>
IValue extreme_of_two(const IValue& a, const IValue& b) {
  const IValue& chosen = compare_numbers<Compare>({b, a}).toBool() ? b : a;
  return a.isDouble() || b.isDouble() ? IValue(real_of(chosen)) : chosen;
}

template <IValue (*kCombine)(const IValue&, const IValue&)>
IValue fold_numbers(Numbers x) {
  IValue result = x[0];
  for (const IValue& number : x.slice(1)) result = kCombine(result, number);
  return result;
}

IValue true_quotient(Numbers x) {
  if (!is_true(x[1])) fail("the arithmetic of shapes divides by zero");
  return real_of(x[0]) / real_of(x[1]);
}

/// The remainder has the sign of the divisor.
IValue python_remainder(Numbers x) {
  (void)true_quotient(x);
  const auto adjusted = [](auto rest, auto divisor) {
    return rest != 0 && (rest < 0) != (divisor < 0) ? rest + divisor : rest;
  };
  if (any_real(x)) return adjusted(std::fmod(real_of(x[0]), real_of(x[1])), real_of(x[1]));
  const std::int64_t divisor = whole_of(x[1]);
  return divisor == -1 ? 0 : adjusted(whole_of(x[0]) % divisor, divisor);
}

IValue floor_quotient(Numbers x) {
  const IValue multiple = sum_of_two(x[0], negative_of(python_remainder(x)));
  if (any_real(x)) return std::round(real_of(multiple) / real_of(x[1]));
  return whole_of(x[1]) == -1 ? negative_of(multiple) : IValue(multiple.toInt() / whole_of(x[1]));
}

IValue power_of(Numbers x) {
  if (any_real(x) || whole_of(x[1]) < 0) return std::pow(real_of(x[0]), real_of(x[1]));
  IValue result = 1;
  IValue square = x[0];
  for (std::int64_t exponent = whole_of(x[1]); exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) result = product_of_two(result, square);
    if (exponent > 1) square = product_of_two(square, square);
  }
  return result;
}

template <class Combine>
IValue bitwise(Numbers x) {
  const std::int64_t bits = Combine()(whole_of(x[0]), whole_of(x[1]));
  return x[0].isBool() && x[1].isBool() ? IValue(bits != 0) : IValue(bits);
}

template <double (*kRound)(double)>
IValue rounded_to_whole(Numbers x) {
  return x[0].isDouble() ? to_whole(kRound(x[0].toDouble())) : IValue(whole_of(x[0]));
}

template <double (*kFunction)(double)>
IValue real_function(Numbers x) {
  return kFunction(real_of(x[0]));
}

constexpr std::size_t kAnyCount = SIZE_MAX;

constexpr auto kArithmetic = std::to_array<Arithmetic>({
    {" add + Add ", 1, kAnyCount, fold_numbers<sum_of_two>},
    {" mul * Mul ", 1, kAnyCount, fold_numbers<product_of_two>},
    {" sub - ", 2, 2, [](Numbers x) { return sum_of_two(x[0], negative_of(x[1])); }},
    {" truediv / Rational IntTrueDiv FloatTrueDiv ", 2, 2, true_quotient},
    {" floordiv // FloorDiv CleanDiv ", 2, 2, floor_quotient},
    {" mod % Mod PythonMod ", 2, 2, python_remainder},
    {" pow ** Pow PowByNatural FloatPow ", 2, 2, power_of},
    {" lshift << ", 2, 2,
     [](Numbers x) {
       return product_of_two(x[0], power_of({2, x[1]}));
     }},
    {" rshift >> ", 2, 2,
     [](Numbers x) {
       return floor_quotient({x[0], power_of({2, x[1]})});
     }},
    {" neg ", 1, 1, [](Numbers x) { return negative_of(x[0]); }},
    {" pos Integer Float ", 1, 1, [](Numbers x) { return x[0]; }},
    {" abs Abs ", 1, 1, [](Numbers x) { return real_of(x[0]) < 0 ? negative_of(x[0]) : x[0]; }},
    {" max Max ", 1, kAnyCount, fold_numbers<extreme_of_two<std::greater<>>>},
    {" min Min ", 1, kAnyCount, fold_numbers<extreme_of_two<std::less<>>>},
    {" eq == Eq ", 2, 2, compare_numbers<std::equal_to<>>},
    {" ne != Ne ", 2, 2, compare_numbers<std::not_equal_to<>>},
    {" lt < ", 2, 2, compare_numbers<std::less<>>},
    {" le <= ", 2, 2, compare_numbers<std::less_equal<>>},
    {" gt > ", 2, 2, compare_numbers<std::greater<>>},
    {" ge >= ", 2, 2, compare_numbers<std::greater_equal<>>},
    {" and_ & ", 2, 2, bitwise<std::bit_and<>>},
    {" or_ | ", 2, 2, bitwise<std::bit_or<>>},
    {" xor ^ ", 2, 2, bitwise<std::bit_xor<>>},
    {" and ", 2, 2, [](Numbers x) { return x[is_true(x[0]) ? 1 : 0]; }},
    {" or ", 2, 2, [](Numbers x) { return x[is_true(x[0]) ? 0 : 1]; }},
    {" not not_ ", 1, 1, [](Numbers x) { return IValue(!is_true(x[0])); }},
    {" ite ", 3, 3, [](Numbers x) { return x[is_true(x[0]) ? 1 : 2]; }},
    {" float ToFloat ", 1, 1, [](Numbers x) { return IValue(real_of(x[0])); }},
    {" int trunc TruncToInt ", 1, 1, rounded_to_whole<::trunc>},
    {" floor FloorToInt ", 1, 1, rounded_to_whole<::floor>},
    {" ceil ceiling CeilToInt ", 1, 1, rounded_to_whole<::ceil>},
    {" round RoundToInt ", 1, 1, rounded_to_whole<::nearbyint>},
    {" sqrt OpaqueUnaryFn_sqrt ", 1, 1, real_function<::sqrt>},
    {" log2 OpaqueUnaryFn_log2 ", 1, 1, real_function<::log2>},
});

}  // namespace

double real_of(const IValue& number) {
  return number.isDouble() ? number.toDouble() : static_cast<double>(whole_of(number));
}

bool is_true(const IValue& number) { return real_of(number) != 0; }

const Arithmetic* find_arithmetic(std::string_view name, std::size_t operands) {
  for (const std::string_view module :
       {"_operator.", "builtins.", "math.", "torch.sym_", "torch._sym_"}) {
    if (name.starts_with(module)) name.remove_prefix(module.size());
  }
  const std::string word = " " + std::string(name) + " ";
  for (const Arithmetic& function : kArithmetic) {
    if (function.names.find(word) == std::string_view::npos) continue;
    if (operands < function.least_operands || operands > function.most_operands)
      fail("'", name, "' is given ", operands, " operands");
    return &function;
  }
  return nullptr;
}

}  // namespace bigtorch::detail
