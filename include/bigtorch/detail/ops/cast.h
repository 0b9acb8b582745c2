#pragma once

// What Module::to does to a weight without data: `weight.set_data(weight.to(...))`.

#include "bigtorch/detail/memory/offloaded.h"
#include "bigtorch/detail/ops/op.h"

namespace bigtorch::detail {

/// For `to`. An empty weight stays empty, and within Module::to an offloaded one stays offloaded.
/// Anywhere else, as in `forward`, a cast is the ordinary copy.
inline bool handle_to(Call& call) {
  const at::Tensor tensor = call[0].toTensor();
  const at::ScalarType dtype = call.argument("dtype")->toScalarType();
  if (!can_cast_lazily(tensor, dtype)) return false;
  const c10::IValue* device = call.argument("device");
  const bool only_casts =
      (device == nullptr || with_index(device->toDevice()) == tensor.device()) &&
      !call.argument("copy")->toBool() && call.argument("memory_format")->isNone();
  if (!only_casts || (is_placeholder(tensor) && !is_inside_module_to())) return false;
  call.finish({cast_weight(tensor, dtype)});
  return true;
}

/// For the question that LibTorch asks before `set_data`.
inline bool handle_set_data(Call& call) {
  const at::Tensor& old = call[0].toTensor();
  if (is_placeholder(old) && !is_placeholder(call[1].toTensor())) {
    fail(weight_of(old).label(),
         " is offloaded, so it cannot be moved or replaced. Call undispatch_model first, load with "
         "load_checkpoint_and_dispatch, or change its dtype with cast_floating");
  }
  backing_as<Empty>(old) != nullptr ? call.finish({true}) : call.run();
  return true;
}

}  // namespace bigtorch::detail
