#include "exported/expression.h"

#include <array>
#include <cctype>
#include <charconv>
#include <limits>
#include <set>

#include "bigtorch/error.h"

namespace bigtorch::detail {

class Expression::Parser {
 public:
  Parser(std::string_view text, const Resolve& resolve, std::vector<Step>& steps)
      : text_(text), rest_(text), resolve_(resolve), steps_(steps) {}

  void parse_all() {
    parse(0);
    if (!peek().empty()) refuse();
  }

 private:
  static constexpr int kMostDepth = 200;
  static constexpr int kNotLevel = 3;
  static constexpr int kSignLevel = 11;
  /// Python's binary operators, from those that bind the least.
  static constexpr std::array<std::string_view, 13> kLevels{
      "",      " or ",       " and ", "",    " == != < <= > >= ", " | ", " ^ ", " & ", " << >> ",
      " + - ", " * / // % ", "",      " ** "};

  [[noreturn]] void refuse() const {
    fail("the condition on shapes '", text_.substr(0, 200), "' cannot be understood at '",
         rest_.substr(0, 20), "'");
  }

  static bool is_word(char c) { return std::isalnum(static_cast<unsigned char>(c)) || c == '_'; }
  static bool is_number(std::string_view token) {
    return !token.empty() && token[0] >= '0' && token[0] <= '9';
  }

  /// The next token, which is empty at the end.
  std::string_view peek() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \n"), rest_.size()));
    if (rest_.empty()) return rest_;
    if (rest_[0] == '\'' || rest_[0] == '"') {
      const std::size_t end = rest_.find(rest_[0], 1);
      if (end == std::string_view::npos) refuse();
      return rest_.substr(0, end + 1);
    }
    if (is_number(rest_)) {
      double ignored = 0;
      const char* end = std::from_chars(rest_.data(), rest_.data() + rest_.size(), ignored).ptr;
      return rest_.substr(0, end - rest_.data());
    }
    if (is_word(rest_[0]))
      return rest_.substr(0, std::find_if_not(rest_.begin(), rest_.end(), is_word) - rest_.begin());
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "<<", ">>", "//", "**"}) {
      if (rest_.starts_with(pair)) return pair;
    }
    return rest_.substr(0, 1);
  }

  std::string_view take() {
    const std::string_view token = peek();
    if (token.empty()) refuse();
    rest_.remove_prefix(token.size());
    return token;
  }

  std::string_view take_unquoted() {
    const std::string_view token = take();
    return token[0] == '\'' || token[0] == '"' ? token.substr(1, token.size() - 2) : token;
  }

  bool accept(std::string_view token) { return peek() == token && !take().empty(); }

  void expect(std::string_view token) {
    if (!accept(token)) refuse();
  }

  void emit(std::string_view function, std::size_t operands) {
    steps_.push_back({find_arithmetic(function, operands), operands});
    if (steps_.back().function == nullptr)
      fail("a condition on shapes uses the unknown function '", function, "'");
  }

  void emit_number(std::string_view token) {
    const char* end = token.data() + token.size();
    std::int64_t whole = 0;
    double real = 0;
    const auto is_all = [&](auto result) { return result.ptr == end && result.ec == std::errc(); };
    if (is_all(std::from_chars(token.data(), end, whole)))
      return steps_.push_back({.constant = whole});
    if (!is_all(std::from_chars(token.data(), end, real))) refuse();
    steps_.push_back({.constant = real});
  }

  int level_of_next() {
    const std::string word = " " + std::string(peek()) + " ";
    for (int level = 0; level < std::ssize(kLevels); ++level) {
      if (kLevels[level].find(word) != std::string_view::npos) return level;
    }
    return -1;
  }

  /// Parses an operand, and the operators after it that bind at least as much as `least`.
  void parse(int least) {
    if (++depth_ > kMostDepth) fail("a condition on shapes nests over ", kMostDepth, " deep");
    const auto start = std::ssize(steps_);
    parse_operand();
    for (int level = level_of_next(); level >= least; level = level_of_next()) {
      const std::string_view symbol = take();
      parse(symbol == "**" ? kSignLevel : level + 1);
      emit(symbol, 2);
    }
    if (least == 0 && accept("if")) {
      const auto condition = std::ssize(steps_);
      parse(1);
      std::rotate(steps_.begin() + start, steps_.begin() + condition, steps_.end());
      expect("else");
      parse(0);
      emit("ite", 3);
    }
    --depth_;
  }

  void parse_operand() {
    const std::string_view token = take();
    if (token == "(") {
      parse(0);
      expect(")");
    } else if (token == "not" || token == "-" || token == "+") {
      parse(token == "not" ? kNotLevel : kSignLevel);
      emit(token == "-" ? "neg" : token, 1);
    } else if (token == "True" || token == "False") {
      steps_.push_back({.constant = token == "True"});
    } else if (is_number(token) || token == "inf") {
      emit_number(token);
    } else if (is_word(token[0])) {
      parse_name(std::string(token));
    } else {
      refuse();
    }
  }

  void parse_name(std::string name) {
    const bool is_input = name == "L";
    while (true) {
      if (accept(".")) {
        name.append(".").append(take());
      } else if (accept("[")) {
        name.append(".").append(take_unquoted());
        expect("]");
      } else if (!accept("(")) {
        return name == "math.inf" ? emit_number("inf")
                                  : steps_.push_back({.variable = resolve_(name)});
      } else if (!is_input) {
        return parse_call(name);
      } else {
        expect(")");
        name += "()";
      }
    }
  }

  void parse_call(const std::string& name) {
    if (name == "Symbol" || name == "Float") {
      const std::string first(take_unquoted());
      name == "Float" ? emit_number(first) : steps_.push_back({.variable = resolve_(first)});
      // The keyword arguments are sympy's assumptions and precision.
      while (!accept(")")) take();
      return;
    }
    std::size_t operands = 0;
    do {
      parse(0);
      ++operands;
    } while (accept(","));
    expect(")");
    emit(name, operands);
  }

  std::string_view text_;
  std::string_view rest_;
  const Resolve& resolve_;
  std::vector<Step>& steps_;
  int depth_ = 0;
};

Expression::Expression(std::string_view text, const Resolve& resolve) {
  Parser(text, resolve, steps_).parse_all();
}

std::optional<c10::IValue> Expression::evaluate(const Variables& variables) const {
  c10::SmallVector<c10::IValue, 8> stack;
  for (const Step& step : steps_) {
    if (step.function != nullptr) {
      const std::size_t kept = stack.size() - step.operands;
      c10::IValue result = step.function->apply(Numbers(stack).slice(kept));
      stack.resize(kept);
      stack.push_back(std::move(result));
    } else if (!step.variable) {
      stack.push_back(step.constant);
    } else if (const std::optional<std::int64_t>& value = variables[*step.variable]) {
      stack.emplace_back(*value);
    } else {
      return std::nullopt;
    }
  }
  return stack.back();
}

std::vector<std::size_t> Expression::variables() const {
  std::set<std::size_t> found;
  for (const Step& step : steps_) {
    if (step.variable) found.insert(*step.variable);
  }
  return {found.begin(), found.end()};
}

}  // namespace bigtorch::detail
