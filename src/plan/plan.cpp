// The planners' entry points, compiled once so that callers need not.

#include "bigtorch/detail/plan/name_tree.h"
#include "bigtorch/detail/plan/planner.h"
#include "bigtorch/detail/plan/preview.h"

namespace bigtorch {

DeviceMap infer_auto_device_map(ModuleRef model, const InferOptions& options) {
  const ModuleTree tree(model);
  return detail::SequentialPlanner(tree, options).plan();
}

MaxMemory get_balanced_memory(ModuleRef model, const BalanceOptions& options) {
  return detail::balance(ModuleTree(model), options);
}

ModuleTree tree_of_names(const LazyTensors& tensors) {
  detail::NameTree names;
  for (const auto& [name, tensor] : tensors) names.insert(name, tensor);
  ModuleTree tree;
  names.add_to(tree, -1, "");
  return tree;
}

PlanPreview preview_plan(const ModuleTree& tree, const MaxMemory& max_memory) {
  const std::vector<detail::PendingWeight> plain(tree.size());
  return detail::preview_of(
      tree,
      detail::ResidencyPlanner(tree, plain, {.max_memory = detail::budgets_or_default(max_memory)})
          .plan());
}

}  // namespace bigtorch
