#pragma once

#include <ATen/ops/zeros.h>

#include "bigtorch/detail/ops/autocast.h"

namespace bigtorch::detail {

/// Multiplies tokens that are sorted by expert with the stacked experts. `offsets` has the end of
/// each expert's tokens. An expert without tokens is not read.
[[nodiscard]] inline at::Tensor grouped_product(const at::Tensor& tokens, const at::Tensor& experts,
                                                const at::Tensor& offsets) {
  const at::Tensor ends = offsets.to(at::kCPU, at::kLong).contiguous();
  at::Tensor result =
      at::zeros({tokens.size(0), experts.size(2)}, tokens.options().device(experts.device()));
  std::int64_t begin = 0;
  for (std::int64_t expert = 0; expert < ends.numel(); ++expert) {
    const std::int64_t end = ends.const_data_ptr<std::int64_t>()[expert];
    if (end > begin)
      result.slice(0, begin, end).copy_(tokens.slice(0, begin, end).mm(experts[expert]));
    begin = end;
  }
  return result;
}

/// For `_grouped_mm` of tokens and stacked experts.
inline bool handle_grouped_mm(Call& call) {
  apply_autocast(call);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::Tensor tokens = call[0].toTensor();
  const at::Tensor experts = call[1].toTensor();
  const at::Tensor offsets = call[2].isTensor() ? call[2].toTensor() : at::Tensor();
  const bool has_bias = call[3].isTensor() && call[3].toTensor().defined();
  const bool usual = is_placeholder(experts) && experts.dim() == 3 && tokens.dim() == 2 &&
                     tokens.size(1) == experts.size(1) && offsets.defined() &&
                     offsets.scalar_type() == at::kInt &&
                     offsets.sizes() == at::IntArrayRef(experts.size(0)) && !has_bias &&
                     (call[4].isNone() || call[4].toScalarType() == tokens.scalar_type());
  if (!usual) return false;
  call.finish({grouped_product(tokens, experts, offsets)});
  return true;
}

}  // namespace bigtorch::detail
