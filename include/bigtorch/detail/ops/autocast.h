#pragma once

#include <ATen/autocast_mode.h>

#include "bigtorch/detail/memory/offloaded.h"
#include "bigtorch/detail/ops/op.h"

namespace bigtorch::detail {

/// Casts the operands of a product as autocast would, if that is on for this op. An offloaded
/// weight is cast lazily, and so in scratch memory, where autocast would copy it once for each
/// thread.
inline void apply_autocast(Call& call) {
  const c10::DeviceType type = call.find(is_placeholder).device().type();
  if (!at::autocast::is_autocast_available(type) || !at::autocast::is_autocast_enabled(type) ||
      !call.op().hasKernelForDispatchKey(
          at::autocast::get_autocast_dispatch_key_from_device_type(type))) {
    return;
  }
  const at::ScalarType dtype = at::autocast::get_autocast_dtype(type);
  call.map([&](const at::Tensor& tensor) {
    const bool eligible = tensor.is_floating_point() && tensor.scalar_type() != at::kDouble;
    if (!eligible) return tensor;
    return is_placeholder(tensor) ? cast_weight(tensor, dtype) : tensor.to(dtype);
  });
}

}  // namespace bigtorch::detail
