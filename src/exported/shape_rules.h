#pragma once

#include <nlohmann/json.hpp>

#include "exported/expression.h"

namespace bigtorch::detail {

/// The shapes that a program was exported for, which the inputs of each call must fit.
class ShapeRules {
 public:
  /// Adds the next input. `sizes` is a list of the schema's SymInts. A number has its own value as
  /// its one size. `aliases` are other names that guards may have for it.
  void add_input(const std::string& name, const std::vector<std::string>& aliases,
                 const nlohmann::json& sizes, bool is_number);

  /// Adds the ranges and the guards of the archive's program, once all inputs are known.
  void add_conditions(const nlohmann::json& program);

  /// A size that may vary is -1.
  [[nodiscard]] std::vector<std::int64_t> sizes(std::size_t input) const;

  /// Whether a guard asks for the input's strides or offset.
  [[nodiscard]] bool layout_matters(std::size_t input) const {
    return inputs_[input].layout_matters;
  }

  /// Throws Error, naming the input and the cause. Each input is a tensor or an int.
  void check(c10::ArrayRef<c10::IValue> inputs) const;

 private:
  struct Size {
    std::int64_t fixed = -1;
    std::optional<Expression> formula{};
    std::vector<std::size_t> symbols{};
  };

  struct Input {
    std::string name{};
    bool is_number = false;
    bool layout_matters = false;
    std::vector<Size> sizes{};
  };

  /// A variable of a guard, such as one size of an input.
  struct Probe {
    enum class Of : std::uint8_t { kSize, kStride, kOffset };
    std::size_t variable = 0;
    std::size_t input = 0;
    Of of = Of::kSize;
    std::size_t dim = 0;
  };

  struct Range {
    Expression value;
    std::int64_t least = 0;
    std::int64_t most = 0;
  };

  class Check;

  std::size_t symbol(const std::string& name);
  std::size_t probe(const std::string& name);

  std::vector<Input> inputs_;
  std::unordered_map<std::string, std::size_t> input_by_name_;
  std::unordered_map<std::string, std::size_t> variables_;
  std::vector<Probe> probes_;
  std::vector<Range> ranges_;
  /// Each with its text.
  std::vector<std::pair<Expression, std::string>> guards_;
};

}  // namespace bigtorch::detail
