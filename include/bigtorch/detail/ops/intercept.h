#pragma once

// Runs an op that takes a marked tensor. See Note [Interception].

#include <vector>

#include "bigtorch/detail/ops/follow.h"
#include "bigtorch/detail/ops/lookup.h"
#include "bigtorch/detail/ops/product.h"

namespace bigtorch::detail {

template <class T>
[[nodiscard]] at::Tensor find_backed(const Call& call) {
  return call.find([](const at::Tensor& tensor) { return backing_as<T>(tensor) != nullptr; });
}

/// LibTorch asks this before `set_data`, which is how Module::to and torch::load change a tensor.
inline void check_set_data(Call& call) {
  const at::Tensor& old = call[0].toTensor();
  const auto* weight = backing_as<Offloaded>(old);
  const auto* next = backing_as<Offloaded>(call[1].toTensor());
  if (weight != nullptr && next == nullptr) {
    fail(weight->label(),
         " is offloaded, so it cannot be moved or replaced. Call undispatch_model "
         "first, or load with load_checkpoint_and_dispatch");
  }
  if (backing_as<Empty>(old) != nullptr) return call.finish({true});
  call.run();
}

/// `to(dtype)` on a whole weight without data stays without data. Returns whether this was one.
inline bool cast_lazily(Call& call) {
  if (call.name() != "to" || call.op().schema().overload_name() != "dtype") return false;
  const at::Tensor tensor = call[0].toTensor();
  const at::ScalarType dtype = call[1].toScalarType();
  auto* hollow = backing_as<Hollow>(tensor);
  const bool wants_copy = call[3].toBool() || !call[4].isNone();
  if (hollow == nullptr || dtype == tensor.scalar_type() || wants_copy || !is_whole(tensor))
    return false;
  if (hollow->source && tensor.sizes() != hollow->source->sizes()) return false;
  const auto* weight = dynamic_cast<const Offloaded*>(hollow);
  if (weight != nullptr && tensor.scalar_type() != weight->visible_dtype()) return false;
  call.finish({hollow->cast_once(tensor, dtype, [&] {
    return weight != nullptr ? recast(*weight, dtype, tensor.device())
                             : empty_tensor(tensor.sizes(), dtype, hollow->name, hollow->source);
  })});
  return true;
}

/// Shapes may flow through an empty tensor; data may not.
inline void run_on_empty(Call& call, const at::Tensor& tensor) {
  const Empty& empty = *backing_as<Empty>(tensor);
  const auto is_real = [](const at::Tensor& t) { return !t.is_meta() && !is_wrapped_number(t); };
  if (call.find(is_real).defined() || (call.traits().mutates && empty.source))
    fail(empty.refusal());
  if (call.traits().in_place && !call.traits().reshapes_in_place) return call.finish({call[0]});
  try {
    call.run();
  } catch (const c10::Error&) {
    fail(empty.refusal());
  }
  call.each([&](const at::Tensor& result) {
    if (!result.is_meta() || backing_as<Empty>(result) != nullptr) return;
    make_empty(result.storage(), empty.name);
    mark(result);
  });
}

inline void refuse_writes(const Call& call) {
  const auto refuse = [&](const at::Tensor& tensor) {
    const auto* weight = backing_as<Offloaded>(tensor);
    const auto* borrowed = backing_as<Borrowed>(tensor);
    if (weight == nullptr && borrowed == nullptr) return;
    const std::string& name = weight != nullptr ? weight->name : borrowed->name;
    const bool trains = !call.traits().mutates || name.ends_with("num_batches_tracked");
    fail("'", name, "' is offloaded, so what ", call.name(),
         " writes to it would be lost. Keep it resident, or call undispatch_model first",
         trains ? "; for inference, call eval()" : "",
         call.name() == "set_" ? "; to load other weights, call load_checkpoint_and_dispatch" : "");
  };
  call.each_written(refuse);
  // In training mode these update their statistics, though their schemas do not say so.
  if (call.name().find("_norm") == std::string::npos || call.argument("running_mean") == nullptr)
    return;
  for (const char* flag : {"training", "use_input_stats"}) {
    const c10::IValue* training = call.argument(flag);
    if (training != nullptr && training->toBool())
      for_each_tensor(*call.argument("running_mean"), refuse);
  }
}

/// Lends the op its weights, and takes them back however it ends.
inline void run_with_weights(Call& call, const std::optional<c10::Device>& device) {
  const Unintercepted plain;
  const auto is_lazy = [](const at::Tensor& t) { return backing_as<Offloaded>(t) != nullptr; };
  // A copy of a weight needs its own memory anyway, so it need not fit in the window.
  if (call.name() == "clone" || call.name() == "_to_copy" || call.name() == "copy_") {
    call.map([&](const at::Tensor& t) { return is_lazy(t) ? read_view(t) : t; });
  }
  std::vector<at::Tensor> views;
  call.each([&](const at::Tensor& t) {
    if (is_lazy(t)) views.push_back(t);
  });
  const Fetched fetched(views);
  try {
    if (!views.empty())
      call.map([&](const at::Tensor& t) { return is_lazy(t) ? fetched.real(t) : t; });
    if (device) move_inputs(call, *device);
    call.run();
    // Some ops return an input as it is, such as dropout outside training.
    const auto is_lent = [&](const at::Tensor& t) {
      return backing_as<Window::Lease>(t) != nullptr ||
             std::any_of(views.begin(), views.end(), [&](const at::Tensor& view) {
               const at::Tensor& held = backing_as<Offloaded>(view)->held;
               return held.defined() && held.is_alias_of(t);
             });
    };
    if (call.find(is_lent).defined())
      call.map([&](const at::Tensor& t) { return is_lent(t) ? t.clone() : t; });
  } catch (...) {
    call.finish({});
    throw;
  }
}

inline void run_marked(Call& call) {
  if (call.name() == "_has_compatible_shallow_copy_type") return check_set_data(call);
  if (call.traits().may_view) {
    if (!cast_lazily(call)) call.pass_down();
    return;
  }
  if (call.traits().reads_no_data && !find_backed<Empty>(call).defined()) return call.run();
  if (const at::Tensor empty = find_backed<Empty>(call); empty.defined())
    return run_on_empty(call, empty);
  refuse_writes(call);

  const std::optional<c10::Device> device = execution_device(call);
  const bool recasts_anchor =
      call.name() == "_to_copy" && backing_as<Anchored>(call[0].toTensor()) != nullptr;
  narrow_lookup(call);
  if (!run_product_in_blocks(call)) run_with_weights(call, device);
  if (!device || call.traits().mutates) return;
  call.map([&](const at::Tensor& result) {
    if (recasts_anchor && result.device() == *device && result.is_contiguous())
      return anchored(result);
    if (!result.is_cpu() && !result.is_meta() && !is_marked(result)) mark(result);
    return result;
  });
}

}  // namespace bigtorch::detail
