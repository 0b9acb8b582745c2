#pragma once

namespace torch::nn {
class Module;
}

namespace bigtorch::detail {

/// `b->weight = a->weight` changes a stock module's member and leaves an orphan in its registry.
/// This registers the members again.
void adopt_members(torch::nn::Module& module);

}  // namespace bigtorch::detail
