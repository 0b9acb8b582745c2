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

/// Whether run_on_few_rows can serve this product: a few rows of fp32, bf16 or fp16 on the CPU meet
/// the whole weight, as in decoding, and no gradient is recorded.
[[nodiscard]] bool suits_few_rows(const Call& call, const Product& product,
                                  const TargetPlace& place);

/// Runs the base's product, and adds the adapter's term to its result.
void run_on_few_rows(Call& call, const Product& product, const TargetPlace& place,
                     c10::function_ref<void()> run_base);

}  // namespace bigtorch::detail
