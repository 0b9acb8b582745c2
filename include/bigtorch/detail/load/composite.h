#pragma once

// Keeps a part of a weight from passing for the weight. See Note [Composite weights].

#include <map>
#include <set>
#include <string>
#include <vector>

#include "bigtorch/detail/weight/composite_of.h"

namespace bigtorch::detail {

/// Says what is wrong and what would load. No renaming would give the right values.
[[nodiscard]] inline std::string explain_composite(const CompositeWeight& weight) {
  return weight.describe() +
         (weight.kind == CompositeWeight::Kind::kQuantised
              ? ". A model that declares the codes and all the scales gets them as they are."
              : ". The weight is computed from these: make it a plain one in Python before saving "
                "(remove_weight_norm, remove_spectral_norm, remove_parametrizations or "
                "prune.remove), or load a model that declares them.");
}

/// `used` are the tensors that the model takes. Throws if it takes the main tensor of a composite
/// weight without the others.
inline void require_whole_composites(const std::vector<const LazyTensor*>& used,
                                     const std::string& origin) {
  std::map<const CompositeWeight*, std::set<std::size_t>> taken;
  for (const LazyTensor* tensor : used) {
    for (const Piece& piece : tensor->pieces()) {
      if (piece.part.weight) taken[piece.part.weight.get()].insert(piece.part.key);
    }
  }
  for (const LazyTensor* tensor : used) {
    for (const Piece& piece : tensor->pieces()) {
      const CompositeWeight* weight = piece.part.weight.get();
      if (weight == nullptr || piece.part.key > 0 || taken[weight].size() == weight->keys.size())
        continue;
      fail<CheckpointError>("the model has no place for a part of a weight in ", origin, ": ",
                            explain_composite(*weight));
    }
  }
}

}  // namespace bigtorch::detail
