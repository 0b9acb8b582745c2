#pragma once

#include <ATen/autocast_mode.h>
#include <torch/nn/module.h>

#include <memory>
#include <type_traits>
#include <utility>

#include "bigtorch/util/nested.h"

namespace bigtorch {

/// A module that runs hooks around another's forward, and holds it as its child "module".
template <class Inner, class Pre, class Post>
class ForwardWrapper : public torch::nn::Module {
 public:
  /// Takes the same arguments as wrap_forward.
  ForwardWrapper(Inner inner, Pre pre, Post post)
      : inner_(std::move(inner)), pre_(std::move(pre)), post_(std::move(post)) {
    register_module("module", inner_);
  }

  /// Calls `pre`, the wrapped module's forward, and `post`.
  template <class... Args>
  auto forward(Args... args) {
    if constexpr (std::is_void_v<std::invoke_result_t<Pre&, Args&...>>) {
      pre_(args...);
      return post_(inner_->forward(std::move(args)...));
    } else {
      [[maybe_unused]] const auto scope = pre_(args...);
      return post_(inner_->forward(std::move(args)...));
    }
  }

  /// The module that this one wraps.
  [[nodiscard]] const Inner& wrapped() const { return inner_; }

 private:
  Inner inner_;
  Pre pre_;
  Post post_;
};

/// Wraps a model so that hooks run around its forward. `model` is a module holder or a shared_ptr.
/// `pre(args&...)` may change the arguments, and what it returns lives until the call ends.
/// `post(result)` gives the result.
template <class Model, class Pre, class Post>
[[nodiscard]] auto wrap_forward(Model model, Pre pre, Post post) {
  return std::make_shared<ForwardWrapper<Model, Pre, Post>>(std::move(model), std::move(pre),
                                                            std::move(post));
}

/// Wraps a model so that its fp16 and bf16 results are cast to fp32.
template <class Model>
[[nodiscard]] auto convert_outputs_to_fp32(Model model) {
  return wrap_forward(
      std::move(model), [](auto&...) {},
      [](auto result) { return convert_to_fp32(std::move(result)); });
}

/// Turns autocast on for this thread while it lives.
class AutocastGuard {
 public:
  /// Ops on devices of that type autocast to `dtype`.
  AutocastGuard(c10::DeviceType device_type, at::ScalarType dtype)
      : device_type_(device_type),
        was_enabled_(at::autocast::is_autocast_enabled(device_type)),
        old_dtype_(at::autocast::get_autocast_dtype(device_type)) {
    at::autocast::set_autocast_enabled(device_type, true);
    at::autocast::set_autocast_dtype(device_type, dtype);
    at::autocast::increment_nesting();
  }

  ~AutocastGuard() {
    if (at::autocast::decrement_nesting() == 0) at::autocast::clear_cache();
    at::autocast::set_autocast_dtype(device_type_, old_dtype_);
    at::autocast::set_autocast_enabled(device_type_, was_enabled_);
  }

  AutocastGuard(const AutocastGuard&) = delete;
  AutocastGuard& operator=(const AutocastGuard&) = delete;

 private:
  c10::DeviceType device_type_;
  bool was_enabled_;
  at::ScalarType old_dtype_;
};

/// Wraps a model so that its forward runs under an AutocastGuard.
template <class Model>
[[nodiscard]] auto autocast(Model model, c10::DeviceType device_type, at::ScalarType dtype) {
  return wrap_forward(
      std::move(model), [=](auto&...) { return AutocastGuard(device_type, dtype); },
      [](auto result) { return result; });
}

/// The model inside any number of wrappers, with its own type and names.
template <class Model>
[[nodiscard]] auto extract_model_from_parallel(const Model& model) {
  if constexpr (requires { model->wrapped(); }) {
    return extract_model_from_parallel(model->wrapped());
  } else {
    return model;
  }
}

}  // namespace bigtorch
