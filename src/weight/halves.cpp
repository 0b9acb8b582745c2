#include "bigtorch/detail/weight/cast_codec.h"
#include "weight/cpu_kernels.h"
#include "weight/cuda_kernels.h"

namespace bigtorch::detail {

namespace {

std::optional<kernels::FloatType> half_type(const at::Tensor& matrix) {
  if (matrix.scalar_type() == at::kHalf) return kernels::FloatType::kHalf;
  if (matrix.scalar_type() == at::kBFloat16) return kernels::FloatType::kBFloat16;
  return std::nullopt;
}

}  // namespace

at::Tensor multiply_halves(const at::Tensor& input, const at::Tensor& matrix) {
  const std::optional<kernels::FloatType> type = half_type(matrix);
  if (!type) return {};
  const kernels::HalfRows rows{*type, static_cast<const std::uint16_t*>(matrix.const_data_ptr()),
                               matrix.size(0), matrix.size(1),
                               input.scalar_type() == matrix.scalar_type()};
  return input.is_cpu() ? multiply_on_cpu(with_dtype(input, at::kFloat), rows)
                        : multiply_on_gpu(input, rows);
}

bool suits_halves(const at::Tensor& input, const at::Tensor& matrix) {
  const std::optional<kernels::FloatType> type = half_type(matrix);
  return type && matrix.is_cpu() && !matrix.is_neg() && matrix.numel() > 0 &&
         is_dense({matrix.size(1), matrix.size(0)}, {matrix.stride(1), matrix.stride(0)}) &&
         kernels::is_faster_on_halves(*type, input.numel() / matrix.size(0));
}

at::Tensor matmul_by_halves(const at::Tensor& input, const at::Tensor& matrix) {
  if (!suits_halves(input, matrix)) return input.matmul(matrix);
  Shape sizes(input.sizes());
  sizes.back() = matrix.size(1);
  return multiply_halves(input.reshape({-1, matrix.size(0)}), matrix.t()).view(sizes);
}

}  // namespace bigtorch::detail
