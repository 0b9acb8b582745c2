#pragma once

// Tensors that have data, and whose ops are intercepted all the same.

#include <memory>
#include <string>

#include "bigtorch/detail/core/storage.h"

namespace bigtorch::detail {

/// Stands behind a parameter on an accelerator. Ops that take it run there.
struct Anchored : Resident {};

/// Stands behind a copy that takes a weight's place for a scope. A write would be lost, so it
/// throws.
struct Aligned : SubStorage {
  std::string name;
};

/// The same tensor with `backing` behind it.
[[nodiscard]] inline at::Tensor backed_by(std::shared_ptr<SubStorage> backing,
                                          const at::Tensor& data, bool marked = true) {
  at::Tensor result =
      view_like(data, sub_storage(data.storage(), 0, size_of(data.storage()), std::move(backing)));
  if (marked) mark(result);
  return result;
}

/// `member` is as in Resident.
[[nodiscard]] inline at::Tensor anchored(const at::Tensor& data,
                                         std::shared_ptr<void> member = {}) {
  const auto backing = std::make_shared<Anchored>();
  backing->member = std::move(member);
  return backed_by(backing, data);
}

}  // namespace bigtorch::detail
