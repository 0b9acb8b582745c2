#pragma once

// An intercepted op and its arguments. See Note [Interception].

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "bigtorch/detail/core/torch_internals.h"

namespace bigtorch::detail {

/// What an op's schema says of it.
struct OpTraits {
  explicit OpTraits(const c10::OperatorHandle& op) {
    const auto& schema = op.schema();
    const bool is_aten = schema.name().starts_with("aten::");
    name = is_aten ? schema.name().substr(6) : schema.name();
    for (const auto& argument : schema.arguments()) {
      const std::string& word = argument.name();
      if (word == "training" || word == "use_input_stats") training = writes.size();
      writes.push_back(argument.alias_info() != nullptr && argument.alias_info()->isWrite());
      statistics.push_back(is_aten && (word == "running_mean" || word == "running_var"));
      read_on_host.push_back(word == "batch_sizes" || word.ends_with("lengths"));
    }
    always_trains =
        name == "batch_norm_update_stats" || name.starts_with("batch_norm_gather_stats");
    copies = name == "copy_" || name == "_to_copy";
    mutates = std::find(writes.begin(), writes.end(), true) != writes.end();
    in_place = mutates && writes[0] && name.ends_with('_') && schema.returns().size() == 1;
    const bool aliases = !schema.returns().empty() && schema.returns()[0].alias_info() != nullptr;
    may_view = (aliases && !mutates) || name == "type_as";
    reshapes_in_place = op.hasTag(at::Tag::inplace_view);
    random = op.hasTag(at::Tag::nondeterministic_seeded);
    pointwise = op.hasTag(at::Tag::pointwise);
    reads_no_data = is_aten && (name.ends_with("_like") || name.starts_with("new_") ||
                                name.starts_with("sym_") || name == "size" || name == "stride" ||
                                name == "is_same_size" || name == "result_type" ||
                                name == "is_set_to" || name == "_assert_tensor_metadata");
  }

  std::string name;
  /// For each argument, whether the schema says that the op writes to it.
  std::vector<bool> writes;
  /// Norms write to their running statistics in training, though their schemas do not say so. The
  /// argument `training`, if there is one, tells whether a call trains.
  std::vector<bool> statistics;
  std::optional<std::size_t> training;
  bool always_trains;
  /// For each argument, whether it must stay on the CPU wherever the op runs.
  std::vector<bool> read_on_host;
  /// It copies between devices by itself.
  bool copies;
  bool mutates;
  bool in_place;
  /// A view, or an op such as `reshape` that decides for itself and copies through other ops.
  bool may_view;
  bool reshapes_in_place;
  bool random;
  bool pointwise;
  bool reads_no_data;
};

template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const auto& item : value.toListRef()) for_each_tensor(item, visit);
  }
}

/// Lists are copied, since the caller shares them.
template <class Map>
void map_tensors(c10::IValue& value, const Map& map) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = map(value.toTensor());
  } else if (value.isList()) {
    auto list = value.toList().copy();
    for (std::size_t i = 0; i < list.size(); ++i) {
      c10::IValue item = list.get(i);
      map_tensors(item, map);
      list.set(i, std::move(item));
    }
    value = list;
  }
}

/// Runs an op on a stack that may hold the last handles of its arguments. LibTorch 2.11 frees those
/// before it has taken the results of an op that returns several of its `out` arguments.
inline void call_on_stack(const c10::OperatorHandle& op, Stack& stack) {
  const bool returns_arguments = op.schema().returns().size() > 1 && op.schema().is_mutable();
  const Stack kept = returns_arguments ? stack : Stack();
  op.callBoxed(stack);
}

/// One call, with its arguments on top of the stack until it runs and its results after.
class Call {
 public:
  Call(const c10::OperatorHandle& op, const OpTraits& traits, c10::DispatchKeySet keys,
       Stack& stack)
      : op_(op),
        traits_(traits),
        keys_(keys),
        stack_(stack),
        base_(stack.size() - traits.writes.size()) {}

  [[nodiscard]] const c10::OperatorHandle& op() const { return op_; }
  [[nodiscard]] const OpTraits& traits() const { return traits_; }
  [[nodiscard]] const std::string& name() const { return traits_.name; }
  [[nodiscard]] std::size_t size() const { return stack_.size() - base_; }
  [[nodiscard]] c10::IValue& operator[](std::size_t i) const { return stack_[base_ + i]; }
  [[nodiscard]] const std::string& argument_name(std::size_t i) const {
    return op_.schema().arguments()[i].name();
  }
  [[nodiscard]] Stack values() const {
    return {stack_.end() - static_cast<std::ptrdiff_t>(size()), stack_.end()};
  }

  /// Null if the op has no such argument.
  [[nodiscard]] c10::IValue* argument(std::string_view name) const {
    for (std::size_t i = 0; i < size(); ++i) {
      if (argument_name(i) == name) return &(*this)[i];
    }
    return nullptr;
  }

  template <class Visit>
  void each(const Visit& visit) const {
    for (std::size_t i = 0; i < size(); ++i) for_each_tensor((*this)[i], visit);
  }

  [[nodiscard]] bool writes(std::size_t i) const {
    if (!traits_.statistics[i] || traits_.writes[i]) return traits_.writes[i];
    return traits_.training ? (*this)[*traits_.training].toBool() : traits_.always_trains;
  }

  template <class Visit>
  void each_written(const Visit& visit) const {
    for (std::size_t i = 0; i < size(); ++i) {
      if (writes(i)) for_each_tensor((*this)[i], visit);
    }
  }

  /// The first tensor that passes `test`, or an undefined one.
  template <class Test>
  [[nodiscard]] at::Tensor find(const Test& test) const {
    at::Tensor found;
    each([&](const at::Tensor& tensor) {
      if (!found.defined() && test(tensor)) found = tensor;
    });
    return found;
  }

  template <class Map>
  void map(const Map& map) {
    for (std::size_t i = 0; i < size(); ++i) map_tensors((*this)[i], map);
  }

  void run() {
    const Unintercepted plain;
    op_.callBoxed(stack_);
  }

  void pass_down() { detail::pass_down(op_, keys_, stack_); }

  /// Returns these instead of running.
  void finish(Stack results) {
    stack_.resize(base_);
    for (auto& result : results) stack_.push_back(std::move(result));
  }

 private:
  const c10::OperatorHandle& op_;
  const OpTraits& traits_;
  c10::DispatchKeySet keys_;
  Stack& stack_;
  std::size_t base_;
};

}  // namespace bigtorch::detail
