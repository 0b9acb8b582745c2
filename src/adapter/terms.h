#pragma once

// What LoRA adds to the result of each kind of op that can take it.

#include <optional>

#include "adapter/active.h"
#include "bigtorch/detail/ops/product.h"

namespace bigtorch::detail {

/// The result of the op gains scale × (first × second), where × is `matmul`.
struct LoraTerm {
  at::Tensor first;
  at::Tensor second;
  at::Scalar scale;
  /// The dimension of the result that the last dimension of that product stands for.
  std::int64_t dim = -1;

  [[nodiscard]] at::Tensor added_to(const at::Tensor& result) const;
};

/// `view` is the argument of the call that lies at `place`, and `product` describes the call if it
/// is one. Gives nothing if the op cannot take the adapter.
[[nodiscard]] std::optional<LoraTerm> lora_term(const Call& call,
                                                const std::optional<Product>& product,
                                                const at::Tensor& view, const TargetPlace& place);

}  // namespace bigtorch::detail
