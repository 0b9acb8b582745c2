#include "formats/composite/composite.h"

#include <set>

#include "bigtorch/detail/weight/composite_of.h"

namespace bigtorch::detail {

LazyTensors mark_composite_weights(LazyTensors tensors) {
  for (const auto find : {find_quantised_weights, find_reparametrised_weights}) {
    for (auto& found : find(tensors)) {
      const auto weight = std::make_shared<const CompositeWeight>(std::move(found));
      for (std::size_t i = 0; i < weight->keys.size(); ++i) {
        LazyTensor tensor = tensors.at(weight->keys[i]);
        tensor.mark_as({weight, i});
        tensors.set(weight->keys[i], std::move(tensor));
      }
    }
  }
  return tensors;
}

LazyTensors with_changes(const LazyTensors& tensors, const TensorChanges& changes) {
  LazyTensors result;
  for (const auto& [name, tensor] : tensors) {
    const auto change = changes.find(name);
    if (change == changes.end()) {
      result.set(name, tensor);
    } else if (const auto& replacement = change->second) {
      result.set(replacement->first, replacement->second);
    }
  }
  return result;
}

void refuse_to_save_bare_codes(const LazyTensors& tensors) {
  std::set<std::string> with_scales;
  for (const auto& weight : find_quantised_weights(tensors)) with_scales.insert(weight.name);
  for (const auto& [name, tensor] : tensors) {
    const CompositeWeight* weight = quantised_weight_in(tensor);
    if (weight == nullptr || with_scales.contains(name)) continue;
    fail<CheckpointError>(weight->describe(), ". Its codes would be saved as '", name,
                          "' with no scale beside them: apply the same rule to the scale.");
  }
}

void refuse_to_cast_codes(const LazyTensors& tensors) {
  for (const auto& [name, tensor] : mark_composite_weights(tensors)) {
    if (const CompositeWeight* weight = quantised_weight_in(tensor)) {
      fail<CheckpointError>(
          weight->describe(),
          ". Codes cannot change their dtype: leave the dtype out to keep the codes "
          "and scales as they are.");
    }
  }
}

void refuse_to_cast_codes(const ModuleTree& tree) {
  // Names, shapes and dtypes are all that is looked at.
  LazyTensors tensors;
  for (const auto& node : tree.nodes()) {
    if (!node.is_module()) tensors.set(node.name, {node.dtype, {.sizes = node.sizes}});
  }
  refuse_to_cast_codes(tensors);
}

}  // namespace bigtorch::detail
