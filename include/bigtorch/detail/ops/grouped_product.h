#pragma once

#include <ATen/ops/zeros.h>

#include "bigtorch/detail/ops/autocast.h"

namespace bigtorch::detail {

/// For `_grouped_mm` of tokens and stacked experts, where `offs` has the end of each expert's
/// tokens. It becomes one product for each expert that has tokens, so no other expert is read.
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
  const at::Tensor ends = offsets.to(at::kCPU, at::kLong).contiguous();
  const at::Tensor result =
      at::zeros({tokens.size(0), experts.size(2)}, tokens.options().device(experts.device()));
  std::int64_t begin = 0;
  for (std::int64_t expert = 0; expert < experts.size(0); ++expert) {
    const std::int64_t end = ends.const_data_ptr<std::int64_t>()[expert];
    const at::Tensor group = tokens.slice(0, begin, end);
    if (group.size(0) > 0) result.slice(0, begin, end).copy_(group.mm(experts[expert]));
    begin = end;
  }
  call.finish({result});
  return true;
}

}  // namespace bigtorch::detail
