#pragma once

#include <c10/util/FunctionRef.h>

#include "bigtorch/detail/ops/product.h"

namespace bigtorch::detail {

/// Whether one of this thread's adapters changes any of the tensor's values.
[[nodiscard]] bool is_adapted(const at::Tensor& tensor);

/// Runs the call if it takes a weight that one of this thread's adapters changes, and returns
/// whether it did. `describe` is null unless the op is a product. `run_base` runs the call as it
/// would be run without adapters. See Note [Adapters].
bool run_with_adapters(Call& call, DescribeProduct describe, c10::function_ref<void()> run_base);

}  // namespace bigtorch::detail
