#pragma once

#include <ATen/core/Tensor.h>

#include <limits>
#include <string>

#include "bigtorch/dtype.h"
#include "bigtorch/error.h"

namespace bigtorch::detail {

/// Magnitudes from here up do not survive a cast to `dtype`: the largest finite value plus half a
/// step, which is where rounding goes past it.
[[nodiscard]] inline double overflow_threshold(at::ScalarType dtype) {
  switch (dtype) {
    case at::kHalf:
      return 65520;
    case at::kBFloat16:
      return 0x1.ffp127;
    case at::kFloat:
      return 0x1.ffffffp127;
    case at::kFloat8_e4m3fn:
      return 464.5;
    case at::kFloat8_e4m3fnuz:
      return 248;
    case at::kFloat8_e5m2:
    case at::kFloat8_e5m2fnuz:
      return 61440;
    default:
      return std::numeric_limits<double>::infinity();
  }
}

/// Tensor::to costs a call through the dispatcher even where it has nothing to do, which adds up
/// around the small products of one token.
[[nodiscard]] inline at::Tensor with_dtype(const at::Tensor& tensor, at::ScalarType dtype) {
  return tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
}

/// Throws if a finite value would not survive the cast.
inline void check_cast(const at::Tensor& values, at::ScalarType dtype, const std::string& name) {
  const at::ScalarType from = values.scalar_type();
  if (from == dtype || values.numel() == 0 || values.is_meta()) return;
  if (c10::isIntegralType(dtype, false) && !values.to(dtype).to(from).equal(values)) {
    fail("'", name, "' holds values that do not fit in ", dtype_name(dtype));
  }
  const double threshold = overflow_threshold(dtype);
  if (!c10::isFloatingType(from) || threshold >= overflow_threshold(from)) return;
  const at::Tensor wide = c10::elementSize(from) == 1 ? values.to(at::kFloat) : values;
  const auto [low, high] = wide.aminmax();
  if (low.item<double>() > -threshold && high.item<double>() < threshold) return;
  const auto largest = wide.abs().nan_to_num(0, 0, 0).max().item<double>();
  if (largest >= threshold) {
    fail("'", name, "' holds ", largest, ", which overflows ", dtype_name(dtype),
         ": use a wider dtype, or list it in keep_in_fp32_modules");
  }
}

}  // namespace bigtorch::detail
