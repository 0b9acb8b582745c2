// The public handle of a pool.

#include "bigtorch/detail/memory/pool.h"
#include "bigtorch/offload/pool.h"
#include "bigtorch/util/memory.h"

namespace bigtorch {
namespace {

/// Throws for an accelerator that the machine lacks.
const MaxMemory& on_present_devices(const MaxMemory& budgets) {
  for (const auto& [device, bytes] : budgets) {
    if (device.is_accelerator() && bytes > 0) (void)device.device();
  }
  return budgets;
}

}  // namespace

MemoryPool::MemoryPool() : MemoryPool(MaxMemory()) {}

MemoryPool::MemoryPool(const MaxMemory& max_memory)
    : pool_(std::make_shared<detail::Pool>(
          detail::budgets_or_default(on_present_devices(max_memory)))) {}

MaxMemory MemoryPool::max_memory() const { return pool_->budgets(); }

void MemoryPool::set_max_memory(const MaxMemory& max_memory) const {
  const detail::Pool::Change change(*pool_);
  MaxMemory budgets = pool_->budgets();
  for (const auto& [device, bytes] : on_present_devices(max_memory)) budgets.set(device, bytes);
  pool_->set_budgets(change, get_max_memory(budgets));
  clear_device_cache();
}

Counters MemoryPool::counters() const {
  const detail::Pool::Snapshot state = pool_->snapshot();
  Counters sum = state.departed;
  for (const auto& model : state.models) model->add_to(sum);
  sum.peak_bytes = pool_->ledger()->peaks();
  return sum;
}

void MemoryPool::reset_counters() const { pool_->reset_counters(); }

Counters LiveCounters::operator()(std::string_view module) const {
  Counters sum;
  if (!tally_) return sum;
  tally_->add_to(sum, module);
  sum.peak_bytes = tally_->ledger->peaks();
  return sum;
}

void LiveCounters::reset() const {
  if (tally_) tally_->reset();
}

}  // namespace bigtorch
