#pragma once

// Putting an op's arguments on a stack for the fallback and taking them off again adds a tenth to
// the host's time for a model on a GPU. So the commonest ops first look at their arguments as they
// are, and go to the fallback only if there is something to do. An op need not be listed here.

#include <ATen/Operators.h>

#include "adapter/apply.h"
#include "bigtorch/detail/init/guards.h"
#include "bigtorch/detail/ops/follow.h"
#include "core/op_kernels.h"

namespace bigtorch::detail {

using Fallback = void(const c10::OperatorHandle&, c10::DispatchKeySet, Stack*);

/// These never read a value or copy, and a view has the marks of its base.
template <class Op>
inline constexpr bool kOnlyViews =
    std::is_same_v<Op, at::_ops::t> || std::is_same_v<Op, at::_ops::transpose_int> ||
    std::is_same_v<Op, at::_ops::select_int> || std::is_same_v<Op, at::_ops::slice_Tensor> ||
    std::is_same_v<Op, at::_ops::view>;

template <Fallback* kFallback, class Op, class Schema = typename Op::schema>
struct CommonOp;

template <Fallback* kFallback, class Op, class Result, class... Arguments>
struct CommonOp<kFallback, Op, Result(Arguments...)> {
  static Result run(c10::DispatchKeySet keys, Arguments... arguments) {
    static const c10::OperatorHandle op =
        c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
    static const OpTraits& traits = *new OpTraits(op);
    if ((kOnlyViews<Op> || is_thread_intercepted()) && !has_init_guard()) {
      // An adapter's guard intercepts every op of its thread, and few of them concern it. It must
      // look at a view's base too, which is how it learns that a load has moved a weight.
      bool matters = false;
      const auto look = [&](const at::Tensor& t) {
        matters = (is_thread_intercepted() && is_adapted(t)) || is_marked(t) || matters;
      };
      (each_tensor(arguments, look), ...);
      if (kOnlyViews<Op> || !matters) {
        const Unintercepted plain;
        return Op::call(std::forward<Arguments>(arguments)...);
      }
    }
    Operands operands;
    (each_tensor(arguments, [&](const at::Tensor& tensor) { operands.add(tensor); }), ...);
    if (is_thread_intercepted() || !operands.run_as_they_are(traits)) {
      return c10::impl::BoxedKernelWrapper<Result(Arguments...)>::call(
          c10::BoxedKernel::makeFromFunction<kFallback>(), op, keys,
          std::forward<Arguments>(arguments)...);
    }
    const Unintercepted plain;
    Result result = Op::call(std::forward<Arguments>(arguments)...);
    if (!traits.mutates) follow(result);
    return result;
  }

  template <class T, class Visit>
  static void each_tensor(const T& argument, const Visit& visit) {
    if constexpr (std::is_same_v<T, at::Tensor>) {
      if (argument.defined()) visit(argument);
    } else if constexpr (std::is_same_v<T, std::optional<at::Tensor>>) {
      if (argument) each_tensor(*argument, visit);
    } else if constexpr (std::is_same_v<T, at::ITensorListRef>) {
      for (const at::Tensor& tensor : argument) each_tensor(tensor, visit);
    }
  }
};

template <Fallback* kFallback, class... Ops>
void register_ops() {
  (register_kernel({Ops::name, Ops::overload_name},
                   torch::CppFunction(TORCH_FN((CommonOp<kFallback, Ops>::run)))),
   ...);
}

/// Each returns one tensor, takes tensors only in the forms that `each_tensor` knows, and has no
/// handler of the stage kFirst.
template <Fallback* kFallback>
void register_common_ops() {
  using namespace at::_ops;
  register_ops<kFallback, linear, matmul, conv2d, scaled_dot_product_attention, layer_norm,
               rms_norm, softmax_int, add_Tensor, mul_Tensor, silu, gelu, relu, copy_, cat, roll,
               view, reshape, t, transpose_int, select_int, slice_Tensor>();
}

}  // namespace bigtorch::detail
