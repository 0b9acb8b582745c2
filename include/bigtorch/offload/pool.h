#pragma once

#include <memory>
#include <string>

#include "bigtorch/offload/counters.h"
#include "bigtorch/plan/budget.h"

namespace bigtorch {
namespace detail {
class Pool;
}

/// One budget for several models, which join it through the `pool` option and leave it when they
/// are destroyed. Its memory goes to the weights that are used most. This is a cheap handle, which
/// any thread may use, and the models keep the pool alive.
class BIGTORCH_API MemoryPool {
 public:
  /// Makes a pool whose budget on each device is what is free now, less headroom for activations.
  MemoryPool();
  /// Makes a pool with these budgets. A device that is not listed keeps only the weights that a map
  /// puts there, and has no limit.
  explicit MemoryPool(const MaxMemory& max_memory);

  /// The budgets as they stand.
  [[nodiscard]] MaxMemory max_memory() const;

  /// Changes the budgets of the listed devices while the models run, and has freed the memory when
  /// it returns. Throws BudgetError, and changes nothing, if the models need more than that.
  void set_max_memory(const MaxMemory& max_memory) const;

  /// Returns the sum of the counters of all its models, including those that have left.
  [[nodiscard]] Counters counters() const;

  /// Resets the counters of the pool and of each of its models.
  void reset_counters() const;

  /// A table for people: how each budget is divided, and what each model has cost.
  [[nodiscard]] std::string summary() const;

  /// For the library's own use.
  [[nodiscard]] const std::shared_ptr<detail::Pool>& state() const { return pool_; }

 private:
  std::shared_ptr<detail::Pool> pool_;
};

}  // namespace bigtorch
