#pragma once

#include <ATen/ops/zeros.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <functional>
#include <utility>
#include <vector>

#include "bigtorch/detail/init/reset.h"
#include "bigtorch/module/tensors.h"

namespace bigtorch {

/// Gives each meta tensor memory on `device`, and has its module initialise it.
///
/// LibTorch's own modules are known. Any other needs a `reset_parameters()` that writes in place,
/// and its class must be the model's or be listed: `materialize_meta_tensors<Block>(model, "cpu")`.
/// Otherwise this throws, naming the class, and changes nothing.
template <class... Classes, std::derived_from<torch::nn::Module> Model>
void materialize_meta_tensors(Model& model, Placement device) {
  const ModuleTree tree(model);
  const c10::Device target = device.device();
  std::vector<int> tensors = tree.owners();
  std::erase_if(tensors, [&](int i) { return !tree[i].tensor.is_meta(); });
  // Last first, so that a parent's reset has the last word over its children's.
  std::map<int, detail::Reset, std::greater<>> resets;
  for (const int tensor : tensors) {
    const auto& parent = tree[tree[tensor].parent];
    detail::Reset reset = detail::first_reset<Classes..., Model>(*parent.module);
    if (!reset) reset = detail::stock_reset(*parent.module);
    if (!reset) {
      detail::fail("cannot materialize '", tree[tensor].name, "' unless the `", parent.class_name,
                   ".reset_parameters` method is implemented, and the class is given to "
                   "materialize_meta_tensors<...>");
    }
    resets.try_emplace(tree[tensor].parent, std::move(reset));
  }
  const c10::NoGradGuard no_grad;
  for (const int i : tensors) {
    const at::Tensor zeros =
        at::zeros(tree[i].sizes, at::TensorOptions(tree[i].dtype).device(target));
    detail::replace_groups(tree, {{i, zeros}});
  }
  for (const auto& [module, reset] : resets) reset();
}

/// Whether any parameter or buffer is on the meta device. `recurse` includes those of submodules.
[[nodiscard]] inline bool has_meta_device_parameters_or_buffers(ModuleRef module,
                                                                bool recurse = true) {
  const StateDict tensors = named_module_tensors(module, {.recurse = recurse});
  return std::any_of(tensors.begin(), tensors.end(),
                     [](const auto& item) { return item.second.is_meta(); });
}

/// Whether any parameter of the optimizer is on the meta device.
[[nodiscard]] inline bool has_meta_device_parameters_or_buffers(
    const torch::optim::Optimizer& optimizer) {
  const auto& groups = optimizer.param_groups();
  return std::any_of(groups.begin(), groups.end(),
                     [](const auto& group) { return detail::any_meta(group.params()); });
}

}  // namespace bigtorch
