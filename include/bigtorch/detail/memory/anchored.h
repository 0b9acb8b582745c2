#pragma once

// Tensors that have data, and whose ops are intercepted all the same.

#include <memory>
#include <string>

#include "bigtorch/detail/core/storage.h"

namespace bigtorch::detail {

/// Stands behind a parameter on an accelerator. Ops that take it run there.
struct Anchored : SubStorage {};

/// Stands behind a copy that takes a weight's place for a scope. A write would be lost, so it
/// throws.
struct Aligned : SubStorage {
  std::string name;
};

/// The same tensor, marked, with `backing` behind it.
[[nodiscard]] inline at::Tensor backed_by(std::shared_ptr<SubStorage> backing,
                                          const at::Tensor& data) {
  at::Tensor result =
      view_like(data, sub_storage(data.storage(), 0, size_of(data.storage()), std::move(backing)));
  mark(result);
  return result;
}

[[nodiscard]] inline at::Tensor anchored(const at::Tensor& data) {
  return backed_by(std::make_shared<Anchored>(), data);
}

}  // namespace bigtorch::detail
