// Routes intercepted ops. See Note [Interception].

#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "bigtorch/detail/init/guards.h"
#include "bigtorch/detail/ops/intercept.h"

namespace bigtorch::detail {
namespace {

const OpTraits& traits_of(const c10::OperatorHandle& op) {
  struct Known {
    std::shared_mutex mutex;
    std::unordered_map<c10::OperatorName, OpTraits> traits;
  };
  static Known& known = *new Known;
  {
    const std::shared_lock lock(known.mutex);
    if (const auto found = known.traits.find(op.operator_name()); found != known.traits.end())
      return found->second;
  }
  const std::lock_guard lock(known.mutex);
  return known.traits.try_emplace(op.operator_name(), op).first->second;
}

}  // namespace

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  Call call(op, traits_of(op), keys, *stack);
  if (call.find(is_marked).defined()) return run_marked(call);
  run_unmarked(call);
}

}  // namespace bigtorch::detail
