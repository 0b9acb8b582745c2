#pragma once

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

namespace bigtorch {

/// The result of `work` with the CPU's autocast on.
template <class Work>
auto with_autocast(const Work& work) {
  at::autocast::set_autocast_enabled(at::kCPU, true);
  const auto restore = c10::make_scope_exit([] {
    at::autocast::set_autocast_enabled(at::kCPU, false);
    at::autocast::clear_cache();
  });
  return work();
}

}  // namespace bigtorch
