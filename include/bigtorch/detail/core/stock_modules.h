#pragma once

// What the library knows of LibTorch's own module classes, which it calls stock modules. Each keeps
// its tensors twice: as public members, which `forward` uses, and in the registry, which loads and
// saves use.

#include <functional>
#include <string>

#include "bigtorch/detail/core/torch_internals.h"

namespace bigtorch::detail {

/// An assignment such as `b->weight = a->weight` changes a stock module's member and leaves the old
/// tensor or submodule in its registry. This registers the members again.
void adopt_members(torch::nn::Module& module);

/// Points a stock module's member and its registry at `value`. Returns whether there was such a
/// member.
BIGTORCH_API bool assign_member(torch::nn::Module& module, const std::string& name,
                                const at::Tensor& value);

/// Gives a module's own tensors their initial values.
using Reset = std::function<void()>;

/// Returns an empty function unless the module is a stock module.
[[nodiscard]] BIGTORCH_API Reset stock_reset(torch::nn::Module& module);

}  // namespace bigtorch::detail
