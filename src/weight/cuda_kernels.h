#pragma once

// Runs the CUDA kernels on tensors, in LibTorch's current stream.

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include "bigtorch/detail/core/accelerator.h"
#include "kernels/cuda.h"

namespace bigtorch::detail {

#ifdef BIGTORCH_WITH_CUDA_KERNELS
inline constexpr bool kHasCudaKernels = true;
#else
inline constexpr bool kHasCudaKernels = false;
#endif

/// Nothing unless the kernels can read or write this tensor.
[[nodiscard]] inline std::optional<kernels::FloatType> cuda_float_type(const at::Tensor& tensor) {
  if (!kHasCudaKernels || !tensor.is_cuda()) return std::nullopt;
  if (tensor.scalar_type() == at::kFloat) return kernels::FloatType::kFloat;
  if (tensor.scalar_type() == at::kHalf) return kernels::FloatType::kHalf;
  if (tensor.scalar_type() == at::kBFloat16) return kernels::FloatType::kBFloat16;
  return std::nullopt;
}

// These two are templates so that a build without the kernels never refers to them.

/// Codec::decode on a GPU. Returns false if it did nothing.
template <class Rows>
[[nodiscard]] bool decode_on_gpu(const Rows& rows, const at::Tensor& out) {
  const std::optional<kernels::FloatType> type = cuda_float_type(out);
  if (!type) return false;
  if constexpr (kHasCudaKernels) {
    const c10::DeviceGuard guard(out.device());
    return decode_on_cuda(rows, *type, out.data_ptr(),
                          current_stream(out.device()).native_handle());
  }
  return false;
}

/// Codec::multiply on a GPU.
template <class Rows>
[[nodiscard]] at::Tensor multiply_on_gpu(const at::Tensor& input, const Rows& rows) {
  const std::optional<kernels::FloatType> type = cuda_float_type(input);
  if (!type || input.size(0) > kernels::kMostCudaRows) return {};
  if constexpr (kHasCudaKernels) {
    const c10::DeviceGuard guard(input.device());
    const at::Tensor values = input.contiguous();
    at::Tensor out = at::empty({input.size(0), rows.count}, input.options());
    if (multiply_on_cuda(rows, *type, values.const_data_ptr(), input.size(0), out.data_ptr(),
                         current_stream(input.device()).native_handle())) {
      return out;
    }
  }
  return {};
}

}  // namespace bigtorch::detail
