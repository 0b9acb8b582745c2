#pragma once

// Copies of an offloaded weight go by blocks, so that only the copy itself takes memory.

#include <ATen/ops/empty_like.h>

#include "bigtorch/detail/core/followers.h"
#include "bigtorch/detail/memory/loan.h"
#include "bigtorch/detail/ops/op.h"

namespace bigtorch::detail {

/// `target` has the view's shape. `in_sequence` is as for a Loan.
inline void copy_view(const at::Tensor& target, const at::Tensor& view, bool in_sequence = false) {
  if (view.numel() == 0) return;
  const Offloaded& weight = weight_of(view);
  const RowRange rows = weight.rows_of(view);
  const std::int64_t room =
      std::min(weight.pool->scratch().room(weight.device), kDecodedBlockBytes);
  const std::int64_t decoded = Loan::bytes_to_decode(view);
  std::int64_t limit = weight.window_block();
  if (decoded > 0)
    limit = std::min(limit, room / view.element_size() - 2 * weight.readable.row_length);
  const bool fits = extent(view.sizes(), view.strides()) <= limit && weight.fits_window(rows) &&
                    decoded <= std::max<std::int64_t>(room, 0);
  if (fits || rows.size() == 1 || view.numel() == 1) {
    Loan loan(view, decoded, in_sequence);
    target.copy_(loan.values(view, loan.stored(view)));
    return;
  }
  const Cut cut = cut_to_fit(view.sizes(), view.strides(), limit);
  const std::int64_t size = view.size(cut.dim);
  const std::int64_t step = std::min(cut.step, (size + 1) / 2);
  for (std::int64_t start = 0; start < size; start += step) {
    const std::int64_t length = std::min(step, size - start);
    copy_view(target.narrow(cut.dim, start, length), view.narrow(cut.dim, start, length), true);
  }
}

/// Any tensor as one that has its values.
[[nodiscard]] inline at::Tensor with_values(const at::Tensor& tensor) {
  if (!is_placeholder(tensor)) return tensor;
  at::Tensor copy = at::empty_like(tensor);
  copy_view(copy, tensor);
  return copy;
}

/// For `copy_`.
inline bool handle_copy(Call& call) {
  const at::Tensor target = call[0].toTensor();
  const at::Tensor source = call[1].toTensor();
  if (target.layout() != at::kStrided || target.is_quantized()) return false;
  const Unintercepted plain;
  if (!target.is_meta()) copy_view(target, source.expand(target.sizes()));
  call.finish({target});
  return true;
}

/// For `equal`, with which torch::jit::freeze compares whole weights.
inline bool handle_equal(Call& call) {
  const at::Tensor a = call[0].toTensor();
  const at::Tensor b = call[1].toTensor();
  if (a.layout() != at::kStrided || b.layout() != at::kStrided) return false;
  const Unintercepted plain;
  bool same = a.sizes() == b.sizes();
  for_each_slab(a.sizes(), a.scalar_type(), kMiB, [&](const auto& cut) {
    same = same && with_values(cut(a)).equal(with_values(cut(b)).to(a.device()));
  });
  call.finish({same});
  return true;
}

/// For an op that reaches a weight's values only through other ops, as `clone` does through
/// `copy_`.
inline bool handle_through_other_ops(Call& call) {
  call.pass_down();
  return true;
}

/// A copy of a TorchScript module shares the offloaded weights, which are read-only anyway.
inline bool handle_clone(Call& call) {
  if (!is_inside_deepcopy()) return handle_through_other_ops(call);
  call.finish({snapshot_of(call[0].toTensor())});
  return true;
}

}  // namespace bigtorch::detail
