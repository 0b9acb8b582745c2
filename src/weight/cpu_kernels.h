#pragma once

// Runs the CPU kernels on tensors, and on LibTorch's threads.

#include <ATen/ops/empty.h>

#include "bigtorch/detail/core/cast.h"
#include "weight/threads.h"

namespace bigtorch::detail {

/// Codec::multiply on the CPU, for any kind of rows in kernels/rows.h.
template <class Rows>
[[nodiscard]] at::Tensor multiply_on_cpu(const at::Tensor& input, const Rows& rows) {
  const at::ScalarType dtype = input.scalar_type();
  if (dtype != at::kFloat && dtype != at::kBFloat16 && dtype != at::kHalf) return {};
  const at::Tensor values = with_dtype(input, at::kFloat).contiguous();
  const at::Tensor out = at::empty({input.size(0), rows.count}, at::kFloat);
  const bool done = kernels::multiply(rows, values.const_data_ptr<float>(), input.size(0),
                                      out.data_ptr<float>(), on_torch_threads);
  return done ? with_dtype(out, dtype) : at::Tensor();
}

}  // namespace bigtorch::detail
