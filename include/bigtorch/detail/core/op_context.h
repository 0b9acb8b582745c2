#pragma once

// State that belongs to a thread in the way that grad mode does: LibTorch hands it on to the
// threads that work for that one, such as those of the backward pass.

#include <c10/util/ThreadLocalDebugInfo.h>

#include <memory>

namespace bigtorch::detail {

/// Something that changes what intercepted ops compute, such as the adapters that are in use.
struct OpContext : c10::DebugInfoBase {};

/// Null if this thread has none.
[[nodiscard]] OpContext* op_context();

/// Sets this thread's context while it lives. With null, ops see the weights as they are stored.
class OpContextGuard {
 public:
  explicit OpContextGuard(std::shared_ptr<OpContext> context);

 private:
  c10::DebugInfoGuard guard_;
};

/// Whether this thread is running one of LibTorch's own gradient formulas. The `backward` of an
/// application's torch::autograd::Function is not one.
[[nodiscard]] bool is_inside_gradient_formula();

}  // namespace bigtorch::detail
