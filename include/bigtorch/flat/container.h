#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "bigtorch/checkpoint/rules.h"
#include "bigtorch/detail/load/rules.h"
#include "bigtorch/module/tensors.h"

namespace bigtorch {

/// One layer's parameters, each made from one or more checkpoint tensors as they arrive.
///
///     LayerContainer layer({"qkv", "norm"}, {rules::concatenate({"q.w", "k.w", "v.w"}, "qkv"),
///                                            rules::rename("ln.w", "norm")});
///
/// A dependency that has a parameter's name needs no rule.
class LayerContainer {
 public:
  /// Takes the names of the parameters, and the rules that make them from the checkpoint's tensors.
  explicit LayerContainer(std::initializer_list<std::string> parameter_names, KeyRules mapping = {})
      : names_(parameter_names), mapping_(std::move(mapping)) {}

  /// Takes one of the checkpoint's tensors, and makes the parameters that were waiting for it.
  /// Throws, and changes nothing, for a name that leads to no parameter or that came before.
  void set_dependency(const std::string& name, const at::Tensor& value) {
    if (dependencies_.contains(name)) detail::fail("the dependency '", name, "' is already set");
    if (!is_known(name)) detail::fail("no parameter depends on '", name, "'");
    if (value.is_meta() || is_offloaded(value))
      detail::fail("the dependency '", name, "' has no data");
    LazyTensors pending = pending_;
    pending.set(name, LazyTensor(value));
    const LazyTensors made =
        detail::run_rules(mapping_, pending, detail::Incomplete::kWait).tensors;
    StateDict parameters = parameters_;
    for (const auto& parameter : names_) {
      const LazyTensor* ready = made.find(parameter);
      if (ready == nullptr || parameters.contains(parameter)) continue;
      const at::Tensor view = ready->in_memory();
      parameters.set(parameter, view.defined() ? view : ready->read().to(value.device()));
    }
    dependencies_.set(name, true);
    parameters_ = std::move(parameters);
    pending_ = is_populated() ? LazyTensors() : std::move(pending);
  }

  /// Whether every parameter has a value.
  [[nodiscard]] bool is_populated() const { return parameters_.size() == names_.size(); }

  /// Whether every parameter is also in its final place, in a flat buffer.
  [[nodiscard]] bool is_initialized() const { return is_populated() && flat_; }

  /// The names that the constructor was given.
  [[nodiscard]] const std::vector<std::string>& parameter_names() const { return names_; }

  /// Returns a parameter. Throws Error if it has no value yet.
  [[nodiscard]] const at::Tensor& operator[](const std::string& name) const {
    const at::Tensor* parameter = parameters_.find(name);
    if (parameter == nullptr) detail::fail("the parameter '", name, "' has no value");
    return *parameter;
  }

  /// For the library's own use: takes each parameter from `views`, under `prefix`.
  void adopt(const StateDict& views, const std::string& prefix) {
    for (const auto& name : names_) parameters_.set(name, views.at(prefix + name));
    pending_ = {};
    flat_ = true;
  }

 private:
  [[nodiscard]] bool is_known(const std::string& name) const {
    return std::count(names_.begin(), names_.end(), name) > 0 ||
           std::any_of(mapping_.begin(), mapping_.end(),
                       [&](const KeyRule& rule) { return detail::matches_any(rule.from, name); });
  }

  std::vector<std::string> names_;
  KeyRules mapping_;
  OrderedMap<std::string, bool> dependencies_;
  LazyTensors pending_;
  StateDict parameters_;
  bool flat_ = false;
};

}  // namespace bigtorch
