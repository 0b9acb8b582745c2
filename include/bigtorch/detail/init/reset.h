#pragma once

// Finds the reset_parameters of a module whose class the caller has listed.

#include <torch/nn/module.h>

#include <algorithm>
#include <vector>

#include "bigtorch/detail/core/stock_modules.h"

namespace bigtorch::detail {

/// Empty unless the module is a `Class` that has reset_parameters.
template <class Class>
[[nodiscard]] Reset reset_as(torch::nn::Module& module) {
  if constexpr (requires { typename Class::ContainedType; }) {
    return reset_as<typename Class::ContainedType>(module);
  } else if constexpr (requires(Class & typed) { typed.reset_parameters(); }) {
    if (auto* typed = dynamic_cast<Class*>(&module)) return [typed] { typed->reset_parameters(); };
  }
  return {};
}

template <class... Classes>
[[nodiscard]] Reset first_reset(torch::nn::Module& module) {
  Reset reset;
  (void)((reset = reset_as<Classes>(module)) || ...);
  return reset;
}

[[nodiscard]] inline bool any_meta(const std::vector<at::Tensor>& tensors) {
  return std::any_of(tensors.begin(), tensors.end(),
                     [](const at::Tensor& t) { return t.defined() && t.is_meta(); });
}

}  // namespace bigtorch::detail
