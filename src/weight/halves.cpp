#include "bigtorch/detail/weight/cast_codec.h"
#include "weight/cpu_kernels.h"
#include "weight/cuda_kernels.h"

namespace bigtorch::detail {

at::Tensor multiply_halves(const at::Tensor& input, const at::Tensor& matrix) {
  const bool is_fp16 = matrix.scalar_type() == at::kHalf;
  if (!is_fp16 && matrix.scalar_type() != at::kBFloat16) return {};
  const kernels::HalfRows rows{is_fp16 ? kernels::FloatType::kHalf : kernels::FloatType::kBFloat16,
                               static_cast<const std::uint16_t*>(matrix.const_data_ptr()),
                               matrix.size(0), matrix.size(1),
                               input.scalar_type() == matrix.scalar_type()};
  return input.is_cpu() ? multiply_on_cpu(with_dtype(input, at::kFloat), rows)
                        : multiply_on_gpu(input, rows);
}

bool suits_halves(const at::Tensor& input, const at::Tensor& matrix) {
  const at::ScalarType dtype = matrix.scalar_type();
  return (dtype == at::kHalf || dtype == at::kBFloat16) && matrix.is_cpu() && !matrix.is_neg() &&
         matrix.numel() > 0 &&
         is_dense({matrix.size(1), matrix.size(0)}, {matrix.stride(1), matrix.stride(0)}) &&
         kernels::is_faster_on_halves(input.numel() / matrix.size(0));
}

at::Tensor matmul_by_halves(const at::Tensor& input, const at::Tensor& matrix) {
  if (!suits_halves(input, matrix)) return input.matmul(matrix);
  Shape sizes(input.sizes());
  sizes.back() = matrix.size(1);
  return multiply_halves(input.reshape({-1, matrix.size(0)}), matrix.t()).view(sizes);
}

}  // namespace bigtorch::detail
