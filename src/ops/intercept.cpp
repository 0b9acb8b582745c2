// Routes intercepted ops. See Note [Interception].

#include "bigtorch/detail/ops/intercept.h"

#include <torch/library.h>

#include <array>
#include <mutex>
#include <unordered_map>

#include "adapter/apply.h"
#include "bigtorch/detail/init/guards.h"
#include "ops/common_ops.h"

namespace bigtorch::detail {
namespace {

struct OpEntry {
  explicit OpEntry(const c10::OperatorHandle& op) : traits(op), handler(handler_of(op)) {}
  OpTraits traits;
  OpHandler handler;
};

using NamedEntry = std::pair<const c10::OperatorName, OpEntry>;

/// An op's entry is made at its first call, and never destroyed, since tensors may outlive statics.
const NamedEntry& find_entry(const c10::OperatorHandle& op) {
  struct Known {
    std::mutex mutex;
    std::unordered_map<c10::OperatorName, OpEntry> entries;
  };
  static Known& known = *new Known;
  const std::lock_guard lock(known.mutex);
  return *known.entries.try_emplace(op.operator_name(), op).first;
}

/// Each thread remembers entries by the address of the op's name, which saves a hash and a lock.
const OpEntry& entry_of(const c10::OperatorHandle& op) {
  thread_local std::array<const NamedEntry*, 1021> recent{};
  const c10::OperatorName& name = op.operator_name();
  const NamedEntry*& entry = recent.at(reinterpret_cast<std::uintptr_t>(&name) % recent.size());
  if (entry == nullptr || entry->first != name) entry = &find_entry(op);
  return entry->second;
}

void route(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const OpEntry& entry = entry_of(op);
  Call call(op, entry.traits, keys, *stack);
  const auto run_base = [&] {
    call.find(is_marked).defined() ? run_marked(call, entry.handler) : run_unmarked(call);
  };
  if (!run_with_adapters(call, entry.handler.describe, run_base)) run_base();
}

/// A shared library's initialisers always run, and no tensor can be marked before they have.
[[maybe_unused]] const bool kRegistered =
    (register_fallback(torch::CppFunction::makeFromBoxedFunction<&route>()),
     register_common_ops<&route>(), true);

}  // namespace
}  // namespace bigtorch::detail
