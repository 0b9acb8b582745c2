// Routes intercepted ops. See Note [Interception].

#include "bigtorch/detail/ops/intercept.h"

#include <torch/library.h>

#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "bigtorch/detail/init/guards.h"

namespace bigtorch::detail {
namespace {

struct OpEntry {
  explicit OpEntry(const c10::OperatorHandle& op) : traits(op), handler(handler_of(op)) {}
  OpTraits traits;
  OpHandler handler;
};

/// An op's entry is made at its first call, and never destroyed, since tensors may outlive statics.
const OpEntry& entry_of(const c10::OperatorHandle& op) {
  struct Known {
    std::shared_mutex mutex;
    std::unordered_map<c10::OperatorName, OpEntry> entries;
  };
  static Known& known = *new Known;
  {
    const std::shared_lock lock(known.mutex);
    const auto found = known.entries.find(op.operator_name());
    if (found != known.entries.end()) return found->second;
  }
  const std::lock_guard lock(known.mutex);
  return known.entries.try_emplace(op.operator_name(), op).first->second;
}

void route(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const OpEntry& entry = entry_of(op);
  Call call(op, entry.traits, keys, *stack);
  call.find(is_marked).defined() ? run_marked(call, entry.handler) : run_unmarked(call);
}

/// A shared library's initialisers always run, and no tensor can be marked before they have.
[[maybe_unused]] const bool kRegistered =
    (register_fallback(torch::CppFunction::makeFromBoxedFunction<&route>()), true);

}  // namespace
}  // namespace bigtorch::detail
