#pragma once

#include "bigtorch/detail/memory/offloaded.h"

namespace bigtorch::detail {

/// Whether the tensor is a view of a weight that ranks multiply together. See Note [Shares].
[[nodiscard]] inline bool has_shares(const at::Tensor& tensor) {
  return is_placeholder(tensor) && weight_of(tensor).shares != nullptr;
}

using MultiplyAlone = at::Tensor (*)(const at::Tensor& input, const at::Tensor& matrix);

/// input × matrix, for a matrix that has shares, of which `multiply` gets this rank's part. The
/// result may be in fp32 where the input is narrower. Throws RanksError.
[[nodiscard]] at::Tensor multiply_together(const at::Tensor& input, const at::Tensor& matrix,
                                           MultiplyAlone multiply);

}  // namespace bigtorch::detail
