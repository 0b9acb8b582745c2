#pragma once

#include "bigtorch/checkpoint/lazy_tensor.h"
#include "bigtorch/detail/core/system.h"

namespace bigtorch::detail {

/// Compares two tensors of one shape bit by bit, in bounded memory.
[[nodiscard]] inline bool same_values(const LazyTensor& a, const LazyTensor& b) {
  if (a.is_same(b)) return true;
  // A tie saved at two precisions agrees at the lower one.
  const at::ScalarType dtype = (a.nbytes() <= b.nbytes() ? a : b).scalar_type();
  bool same = true;
  for_each_slab(a.sizes(), a.scalar_type(), 8 * kMiB, [&](const auto& cut) {
    const auto bytes = [&](const LazyTensor& t) {
      return cut(t).read().to(dtype).view(-1).view(at::kByte);
    };
    same = same && bytes(a).equal(bytes(b));
  });
  return same;
}

}  // namespace bigtorch::detail
