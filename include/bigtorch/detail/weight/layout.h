#pragma once

// A model's tensor may lie in memory in another order than that of its dimensions, as a
// channels_last one does. A load keeps that order, since kernels and their rounding depend on it.

#include <algorithm>
#include <numeric>

#include "bigtorch/checkpoint/lazy_tensor.h"

namespace bigtorch::detail {

/// The strides that a tensor keeps through a load: its own, unless they have gaps or overlaps.
[[nodiscard]] inline Shape kept_strides(const at::Tensor& tensor) {
  if (!tensor.is_non_overlapping_and_dense()) return dense_strides(tensor.sizes());
  return {tensor.strides().begin(), tensor.strides().end()};
}

/// The dimensions from the outermost in memory to the innermost.
[[nodiscard]] inline Shape memory_order(at::IntArrayRef strides) {
  Shape order(strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](std::int64_t a, std::int64_t b) { return strides[a] > strides[b]; });
  return order;
}

/// Reorders the dimensions from `from` to `to`, which list the same labels.
[[nodiscard]] inline LazyTensor reordered(LazyTensor tensor, Shape from, const Shape& to) {
  for (std::int64_t i = 0; i < std::ssize(to); ++i) {
    const std::int64_t j = std::find(from.begin(), from.end(), to[i]) - from.begin();
    tensor = tensor.transpose(i, j);
    std::swap(from[i], from[j]);
  }
  return tensor;
}

[[nodiscard]] inline LazyTensor to_memory_order(const LazyTensor& tensor, at::IntArrayRef strides) {
  return reordered(tensor, memory_order(dense_strides(tensor.sizes())), memory_order(strides));
}

[[nodiscard]] inline LazyTensor from_memory_order(const LazyTensor& tensor,
                                                  at::IntArrayRef strides) {
  return reordered(tensor, memory_order(strides), memory_order(dense_strides(tensor.sizes())));
}

}  // namespace bigtorch::detail
