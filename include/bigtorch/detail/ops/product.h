#pragma once

// The one description of "this op is a matrix product", and how each such op gives it.

#include <optional>

#include "bigtorch/detail/ops/op.h"

namespace bigtorch::detail {

/// alpha × (left × right) + beta × addend, where × broadcasts as `matmul` does.
struct Product {
  at::Tensor left;
  at::Tensor right;
  /// It may be undefined.
  at::Tensor addend{};
  at::Scalar beta = 1;
  at::Scalar alpha = 1;
};

/// Gives nothing for operands of ranks that the op refuses, so that it refuses them itself.
using DescribeProduct = std::optional<Product> (*)(const Call& call);

[[nodiscard]] inline std::optional<Product> describe_matmul(const Call& call) {
  return Product{call[0].toTensor(), call[1].toTensor()};
}

[[nodiscard]] inline std::optional<Product> describe_linear(const Call& call) {
  if (call[1].toTensor().dim() != 2) return std::nullopt;
  const Unintercepted plain;
  return Product{call[0].toTensor(), call[1].toTensor().t(),
                 call[2].isTensor() ? call[2].toTensor() : at::Tensor()};
}

/// For `mm` and `mv`, whose right operand has that rank, and for `addmm` and `addmv`, which take
/// the addend first and the two factors last.
template <int kRightRank>
[[nodiscard]] std::optional<Product> describe_mm(const Call& call) {
  const Product product = call.size() == 2
                              ? Product{call[0].toTensor(), call[1].toTensor()}
                              : Product{call[1].toTensor(), call[2].toTensor(), call[0].toTensor(),
                                        call[3].toScalar(), call[4].toScalar()};
  if (product.left.dim() != 2 || product.right.dim() != kRightRank) return std::nullopt;
  return product;
}

/// Whether the tensor is the same at each index of its first dimension.
[[nodiscard]] inline bool repeats_first_dim(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && tensor.size(0) > 0 &&
         (tensor.size(0) == 1 || tensor.stride(0) == 0);
}

/// A decomposed `linear` or `einsum` gives `bmm` one matrix, repeated for the whole batch.
[[nodiscard]] inline std::optional<Product> describe_bmm(const Call& call) {
  Product product{call[0].toTensor(), call[1].toTensor()};
  if (product.left.is_nested() || product.right.is_nested() || product.left.dim() != 3 ||
      product.right.dim() != 3 || product.left.size(0) != product.right.size(0)) {
    return std::nullopt;
  }
  const Unintercepted plain;
  if (repeats_first_dim(product.right)) product.right = product.right.select(0, 0);
  return product;
}

}  // namespace bigtorch::detail
