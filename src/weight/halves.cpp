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

at::Tensor matmul_by_halves(const at::Tensor& input, const at::Tensor& matrix) {
  const at::Tensor rows = matrix.t();
  const at::Tensor result = rows.is_contiguous() && !rows.is_neg()
                                ? multiply_halves(input.reshape({-1, rows.size(1)}), rows)
                                : at::Tensor();
  if (!result.defined()) return input.matmul(matrix);
  Shape sizes(input.sizes());
  sizes.back() = rows.size(0);
  return result.view(sizes);
}

}  // namespace bigtorch::detail
