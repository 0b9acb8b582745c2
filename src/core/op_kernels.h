#pragma once

// The part of detail/core/torch_internals.h that only src/ops needs. See Note [Interception].

#include <torch/library.h>

namespace bigtorch::detail {

/// Has `kernel` get one op's intercepted calls in place of the fallback, for the life of the
/// process.
void register_kernel(const c10::OperatorName& op, torch::CppFunction kernel);

/// Whether this thread's ops are all intercepted, and not only those of marked tensors.
[[nodiscard]] bool is_thread_intercepted();

}  // namespace bigtorch::detail
