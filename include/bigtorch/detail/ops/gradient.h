#pragma once

// Note [Gradients]
// Autograd saves the weights that backward will need. Were it to save the values that an op has
// borrowed, they could never be given back. So it saves a placeholder, and the ops of the backward
// pass borrow the values again as any op does. That holds for gradients of gradients too.
//
// An op that runs whole records LibTorch's own formula. The values that it gets are in a storage of
// their own, which becomes a placeholder when the op ends, and so does each view of it that
// autograd has saved. A product that goes by blocks records the formula in this file.

#include <torch/csrc/autograd/custom_function.h>

#include <utility>
#include <vector>

#include "bigtorch/detail/memory/loan.h"
#include "bigtorch/detail/ops/product.h"

namespace bigtorch::detail {

[[nodiscard]] inline bool records_gradient(const Call& call) {
  return c10::GradMode::is_enabled() &&
         call.find([](const at::Tensor& tensor) { return tensor.requires_grad(); }).defined();
}

/// Lends values in such a way that whatever still refers to them afterwards is a placeholder.
class RevocableValues {
 public:
  RevocableValues() = default;
  RevocableValues(const RevocableValues&) = delete;
  RevocableValues& operator=(const RevocableValues&) = delete;

  ~RevocableValues() {
    for (const auto& [storage, view] : lent_)
      hollow_out(storage, *backing_of(view), weight_of(view).refusal());
  }

  /// Returns `values` with the geometry that `view` has in the whole weight. The storage claims the
  /// weight's size, of which only the part under the view is there.
  [[nodiscard]] at::Tensor lend(const at::Tensor& view, const at::Tensor& values) {
    if (view.numel() == 0) return values;
    const auto backing = std::make_shared<Lent>();
    backing->whole = values.storage();
    const std::uintptr_t start =
        reinterpret_cast<std::uintptr_t>(values.const_data_ptr()) - byte_range(view).first;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie before the buffer.
    const c10::Storage storage = make_storage(reinterpret_cast<void*>(start),
                                              size_of(view.storage()), view.device(), backing);
    lent_.emplace_back(storage, view);
    at::Tensor result = view_like(view, storage);
    mark(result);
    return result;
  }

 private:
  std::vector<std::pair<c10::Storage, at::Tensor>> lent_;
};

/// Gives the result of a product with an offloaded matrix its place in the autograd graph.
class ProductGradient : public torch::autograd::Function<ProductGradient> {
 public:
  /// `result` was computed without grad mode.
  [[nodiscard]] static at::Tensor record(const Product& product, const at::Tensor& result) {
    const bool needed = product.left.requires_grad() || product.right.requires_grad() ||
                        (product.addend.defined() && product.addend.requires_grad());
    if (!needed || !c10::GradMode::is_enabled()) return result;
    const bool on_left = product.right.requires_grad();
    // An addend that is not there still needs its place among the inputs.
    const at::Tensor& other = on_left ? product.right : product.left;
    const at::Tensor addend = product.addend.defined() ? product.addend : other.variable_data();
    return apply(other, addend, Computed{product, result, on_left});
  }

  struct Computed {
    const Product& product;
    const at::Tensor& result;
    /// Whether the weight is the left operand.
    bool on_left;
  };

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& other,
                            const at::Tensor& addend, const Computed& computed) {
    const Product& product = computed.product;
    if (other.requires_grad())
      context->save_for_backward(
          {own_placeholder(computed.on_left ? product.left : product.right)});
    context->saved_data = {{"on_left", computed.on_left},
                           {"alpha", product.alpha.conj()},
                           {"beta", product.beta.conj()},
                           {"other_device", other.device()},
                           {"addend_device", addend.device()}};
    // Autograd forbids writing to a result that is a view.
    return computed.result.variable_data();
  }

  /// Autograd itself sums a gradient over the dimensions along which its input was broadcast.
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto& saved = context->saved_data;
    const auto scaled = [&](const at::Tensor& gradient, const char* factor, const char* device) {
      const at::Scalar scalar = saved.at(factor).toScalar();
      return (scalar.equal(1) ? gradient : gradient.mul(scalar)).to(saved.at(device).toDevice());
    };
    torch::autograd::variable_list result(3);
    if (context->needs_input_grad(0)) {
      const at::Tensor adjoint = context->get_saved_variables()[0].mH();
      result[0] = scaled(saved.at("on_left").toBool() ? adjoint.matmul(gradients[0])
                                                      : gradients[0].matmul(adjoint),
                         "alpha", "other_device");
    }
    if (context->needs_input_grad(1)) result[1] = scaled(gradients[0], "beta", "addend_device");
    return result;
  }

 private:
  /// The same view in a storage of its own, which a later load of the model leaves as it is.
  [[nodiscard]] static at::Tensor own_placeholder(const at::Tensor& view) {
    const auto weight = std::static_pointer_cast<Hollow>(*backing_of(view));
    at::Tensor result =
        view_like(view, hollow_storage(weight, size_of(view.storage()), view.device()));
    mark(result);
    return result;
  }
};

}  // namespace bigtorch::detail
