#pragma once

// What the rest of the library asks of the init guards that are active on this thread.

#include "bigtorch/detail/ops/op.h"

namespace bigtorch::detail {

/// Runs an intercepted op that takes no marked tensor, in the way that this thread's guards ask.
void run_unmarked(Call& call);

/// Whether run_unmarked may do anything but run the op.
[[nodiscard]] bool has_init_guard();

/// Throws if this thread is inside an init guard, whose tensors do not have their final data yet.
void require_no_init_guard();

}  // namespace bigtorch::detail
