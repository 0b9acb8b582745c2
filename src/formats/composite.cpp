#include "formats/composite.h"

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

void refuse_to_cast_codes(const LazyTensors& tensors) {
  for (const auto& [name, tensor] : mark_composite_weights(tensors)) {
    for (const Piece& piece : tensor.pieces()) {
      const auto& weight = piece.part.weight;
      if (!weight || weight->kind != CompositeWeight::Kind::kQuantised || piece.part.key > 0)
        continue;
      fail<CheckpointError>(weight->describe(),
                            ". A change of dtype does not decode it: leave the dtype out to keep "
                            "the codes and scales as they are.");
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
