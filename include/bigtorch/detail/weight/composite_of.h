#pragma once

// Reads the mark on a tensor. See Note [Composite weights].

#include "bigtorch/checkpoint/lazy_tensor.h"

namespace bigtorch::detail {

/// The composite weight whose main tensor is in `tensor`, or null.
[[nodiscard]] inline const CompositeWeight* composite_of(const LazyTensor& tensor) {
  for (const Piece& piece : tensor.pieces()) {
    if (piece.part.weight && piece.part.key == 0) return piece.part.weight.get();
  }
  return nullptr;
}

/// The quantised weight whose codes are in `tensor`, or null.
[[nodiscard]] inline const CompositeWeight* quantised_weight_in(const LazyTensor& tensor) {
  const CompositeWeight* weight = composite_of(tensor);
  return weight != nullptr && weight->kind == CompositeWeight::Kind::kQuantised ? weight : nullptr;
}

}  // namespace bigtorch::detail
