#pragma once

// Recognises the weights that a file stores as several tensors. See Note [Composite weights].

#include <vector>

#include "bigtorch/checkpoint/lazy_tensor.h"
#include "bigtorch/module/tree.h"

namespace bigtorch::detail {

/// Each tensor of codes that has scales. Codes without any, such as plain fp8, are ordinary values.
[[nodiscard]] std::vector<CompositeWeight> find_quantised_weights(const LazyTensors& tensors);

/// What torch.nn.utils makes of a weight: weight_norm, spectral_norm, pruning and parametrizations.
[[nodiscard]] std::vector<CompositeWeight> find_reparametrised_weights(const LazyTensors& tensors);

/// Marks the tensors of both kinds. A tensor that has a mark keeps it.
[[nodiscard]] LazyTensors mark_composite_weights(LazyTensors tensors);

/// Call before saving. Throws CheckpointError if rules have parted codes from their scales, since
/// the new file would then pass for plain fp8.
void refuse_to_save_bare_codes(const LazyTensors& tensors);

/// Call before changing the dtype of a whole set of tensors. Throws CheckpointError if one is
/// quantised, since its codes would then look like values.
void refuse_to_cast_codes(const LazyTensors& tensors);
void refuse_to_cast_codes(const ModuleTree& tree);

}  // namespace bigtorch::detail
