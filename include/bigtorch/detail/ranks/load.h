#pragma once

// The steps that ranks take together in a load. Each throws RanksError.

#include <c10/util/FunctionRef.h>

#include <vector>

#include "bigtorch/detail/weight/pending.h"
#include "bigtorch/module/tree.h"
#include "bigtorch/offload/load_options.h"

namespace bigtorch::detail {

/// Runs a load. If that throws on one rank, the next of the steps below throws on the others.
void fail_together(const Ranks& ranks, c10::function_ref<void()> load);

/// Checks that all ranks load the same weights, and gives the matrices shares that follow the
/// ranks' `budgets`. If those are only what is free, ranks on one host divide its RAM among them.
void share_weights(const Ranks& ranks, const ModuleTree& tree, const LoadOptions& options,
                   std::vector<PendingWeight>& weights, MaxMemory& budgets);

/// Returns once all ranks have read their weights.
void await_loads(const Ranks& ranks);

}  // namespace bigtorch::detail
