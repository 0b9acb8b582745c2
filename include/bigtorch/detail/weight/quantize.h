#pragma once

#include <optional>
#include <string>

#include "bigtorch/checkpoint/lazy_tensor.h"

namespace bigtorch::detail {

/// A packed tensor whose blocks are computed from `tensor` whenever they are read. Nothing if it is
/// packed already, is one part of a composite weight, or has the wrong shape. Throws if `method` is
/// unknown. Errors call the tensor `name`.
[[nodiscard]] std::optional<LazyTensor> quantized(const LazyTensor& tensor,
                                                  const std::string& method,
                                                  const std::string& name);

}  // namespace bigtorch::detail
