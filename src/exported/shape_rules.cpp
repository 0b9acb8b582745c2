#include "exported/shape_rules.h"

#include <ATen/core/Tensor.h>

#include <charconv>

#include "bigtorch/detail/core/names.h"
#include "formats/json/json.h"

namespace bigtorch::detail {

std::size_t ShapeRules::symbol(const std::string& name) {
  return variables_.try_emplace(name, variables_.size()).first->second;
}

/// The name is "L.", an input's, and then ".size().1", ".stride().1", ".storage_offset()" or, for a
/// number, nothing.
std::size_t ShapeRules::probe(const std::string& name) {
  const std::size_t call = name.find("()");
  const std::string_view head = std::string_view(name).substr(0, call);
  const std::string_view property = call == std::string::npos ? "size" : last_component(head);
  const auto input =
      input_by_name_.find(std::string(call == std::string::npos ? head : parent_name(head)));
  Probe probe{.variable = symbol(name)};
  if (call != std::string::npos && call + 3 < name.size())
    std::from_chars(name.data() + call + 3, name.data() + name.size(), probe.dim);
  if (property == "stride") probe.of = Probe::Of::kStride;
  if (property == "storage_offset") probe.of = Probe::Of::kOffset;
  const bool is_size = probe.of == Probe::Of::kSize;
  if (input == input_by_name_.end() || (is_size && property != "size") ||
      (!is_size && inputs_[input->second].is_number) ||
      (probe.of != Probe::Of::kOffset && probe.dim >= inputs_[input->second].sizes.size()))
    fail("a guard asks for '", name, "', which no input has");
  probe.input = input->second;
  if (!is_size) inputs_[probe.input].layout_matters = true;
  probes_.push_back(probe);
  return probe.variable;
}

void ShapeRules::add_input(const std::string& name, const std::vector<std::string>& aliases,
                           const nlohmann::json& sizes, bool is_number) {
  for (const std::string& alias : aliases) input_by_name_.emplace("L." + alias, inputs_.size());
  input_by_name_["L." + name] = inputs_.size();
  Input& input = inputs_.emplace_back(Input{.name = name, .is_number = is_number});
  for (const nlohmann::json& given : sizes) {
    Size& size = input.sizes.emplace_back();
    if (given.contains("as_int")) {
      size.fixed = json_int(given.at("as_int"));
      continue;
    }
    size.symbols = size.formula
                       .emplace(given.at("as_expr").at("expr_str").get<std::string>(),
                                [&](const std::string& word) { return symbol(word); })
                       .variables();
  }
}

void ShapeRules::add_conditions(const nlohmann::json& program) {
  for (const auto& [formula, range] : program.at("range_constraints").items()) {
    const auto bound = [&given = range](const char* key, std::int64_t none) {
      return given.at(key).is_null() ? none : json_int(given.at(key));
    };
    // Export writes 2 for a size that has no lower bound, since it traces as if no size were 0 or
    // 1. Python lets those two pass as well.
    const std::int64_t least = bound("min_val", INT64_MIN);
    ranges_.push_back({Expression(formula, [&](const std::string& word) { return symbol(word); }),
                       least == 2 ? 0 : least, bound("max_val", INT64_MAX)});
  }
  // Those of plain symbols come first, as they make the clearest errors.
  std::stable_partition(ranges_.begin(), ranges_.end(),
                        [](const Range& range) { return range.value.is_variable(); });
  for (const nlohmann::json& guard : program.value("guards_code", nlohmann::json::array())) {
    const auto code = guard.get<std::string>();
    guards_.emplace_back(Expression(code, [&](const std::string& word) { return probe(word); }),
                         code);
  }
}

std::vector<std::int64_t> ShapeRules::sizes(std::size_t input) const {
  std::vector<std::int64_t> result;
  if (inputs_[input].is_number) return result;
  for (const Size& size : inputs_[input].sizes) result.push_back(size.fixed);
  return result;
}

/// The check of one call's inputs.
class ShapeRules::Check {
 public:
  Check(const ShapeRules& rules, c10::ArrayRef<c10::IValue> inputs)
      : rules_(rules),
        inputs_(inputs),
        values_(rules.variables_.size()),
        origins_(values_.size()) {}

  void run() {
    for (std::size_t i = 0; i < inputs_.size(); ++i) check_fixed_sizes(i);
    for_each_formula([&](const Size& size, Place place) { solve(size, place); });
    for_each_formula([&](const Size& size, Place place) { check_formula(size, place); });
    for (const Range& range : rules_.ranges_) check_range(range);
    for (const Probe& probe : rules_.probes_) values_[probe.variable] = value_of(probe);
    for (const auto& [guard, code] : rules_.guards_) {
      if (is_true(guard.evaluate(values_).value_or(true))) continue;
      std::vector<std::string> given;
      for (const std::size_t variable : guard.variables())
        given.push_back(std::to_string(values_[variable].value_or(0)));
      fail("the program was exported for inputs where ", code, ", but those are ", join(given));
    }
  }

 private:
  struct Place {
    std::size_t input = 0;
    std::size_t dim = 0;
  };

  [[nodiscard]] std::int64_t size_at(Place place) const {
    const c10::IValue& input = inputs_[place.input];
    return input.isTensor() ? input.toTensor().sizes()[place.dim] : input.toInt();
  }

  [[nodiscard]] std::string describe(Place place) const {
    const std::string& name = rules_.inputs_[place.input].name;
    if (!inputs_[place.input].isTensor()) return text("the input '", name, "' is ", size_at(place));
    return text("the input '", name, "' has shape ", inputs_[place.input].toTensor().sizes());
  }

  [[nodiscard]] std::int64_t value_of(const Probe& probe) const {
    if (probe.of == Probe::Of::kSize) return size_at({probe.input, probe.dim});
    const at::Tensor& tensor = inputs_[probe.input].toTensor();
    return probe.of == Probe::Of::kStride ? tensor.strides()[probe.dim] : tensor.storage_offset();
  }

  template <class Visit>
  void for_each_formula(const Visit& visit) const {
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      const std::vector<Size>& sizes = rules_.inputs_[i].sizes;
      for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
        if (sizes[dim].formula) visit(sizes[dim], Place{i, dim});
      }
    }
  }

  void check_fixed_sizes(std::size_t i) const {
    const std::vector<Size>& sizes = rules_.inputs_[i].sizes;
    if (inputs_[i].isTensor() && inputs_[i].toTensor().dim() != std::ssize(sizes))
      fail(describe({i}), ", but the program takes ", sizes.size(), " dimensions");
    for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
      if (sizes[dim].formula || sizes[dim].fixed == size_at({i, dim})) continue;
      fail(describe({i, dim}), ", but the export fixed dimension ", dim, " at ", sizes[dim].fixed,
           ". To let it vary, export with dynamic_shapes");
    }
  }

  [[nodiscard]] std::optional<std::int64_t> evaluate(const Expression& formula) const {
    const auto value = formula.evaluate(values_);
    return value && value->isInt() ? std::optional(value->toInt()) : std::nullopt;
  }

  /// Finds a symbol from the first size that is a multiple of it plus a constant.
  void solve(const Size& size, Place place) {
    if (!size.formula || size.symbols.size() != 1 || values_[size.symbols[0]]) return;
    std::optional<std::int64_t>& value = values_[size.symbols[0]];
    const auto at = [&](std::int64_t guess) {
      value = guess;
      return static_cast<double>(evaluate(*size.formula).value_or(0));
    };
    const double step = at(2) - at(1);
    const bool is_linear = step != 0 && at(3) - at(2) == step && at(1001) - at(1) == 1000 * step;
    const double solution = 1 + (static_cast<double>(size_at(place)) - at(1)) / step;
    value.reset();
    if (!is_linear || std::abs(solution) > 0x1p53) return;
    if (solution != std::floor(solution)) {
      fail(describe(place), ", but dimension ", place.dim, " must be one of ..., ", at(2), ", ",
           at(3), ", ", at(4), ", ...");
    }
    value = static_cast<std::int64_t>(solution);
    origins_[size.symbols[0]] = place;
  }

  void check_formula(const Size& size, Place place) const {
    const auto wanted = size.formula ? evaluate(*size.formula) : std::nullopt;
    if (!wanted || *wanted == size_at(place)) return;
    fail(describe(place), ", but dimension ", place.dim, " must be ", *wanted,
         size.symbols.empty() ? "" : ", since " + describe(origins_[size.symbols[0]]));
  }

  void check_range(const Range& range) const {
    const auto value = evaluate(range.value);
    if (!value || (*value >= range.least && *value <= range.most)) return;
    const std::vector<std::size_t> symbols = range.value.variables();
    if (symbols.empty()) return;
    const Place place = origins_[symbols[0]];
    const bool is_large = *value > range.most;
    const std::string bound =
        text(is_large ? "at most " : "at least ", is_large ? range.most : range.least);
    fail(describe(place), ", but dimension ", place.dim,
         *value == size_at(place) ? " must be " + bound
                                  : text(" leads to ", *value, " for a size that must be ", bound));
  }

  const ShapeRules& rules_;
  c10::ArrayRef<c10::IValue> inputs_;
  Variables values_;
  /// For each symbol, the size that it was found from.
  std::vector<Place> origins_;
};

void ShapeRules::check(c10::ArrayRef<c10::IValue> inputs) const { Check(*this, inputs).run(); }

}  // namespace bigtorch::detail
