#pragma once

// Recognises the weights that a file stores as several tensors. See Note [Composite weights].

#include <functional>
#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "bigtorch/checkpoint/lazy_tensor.h"
#include "bigtorch/module/tree.h"
#include "formats/formats.h"

namespace bigtorch::detail {

/// Each tensor of codes that has scales. Codes without any, such as plain fp8, are ordinary values.
[[nodiscard]] std::vector<CompositeWeight> find_quantised_weights(const LazyTensors& tensors);

/// What torch.nn.utils makes of a weight: weight_norm, spectral_norm, pruning and parametrizations.
[[nodiscard]] std::vector<CompositeWeight> find_reparametrised_weights(const LazyTensors& tensors);

/// Marks the tensors of both kinds. A tensor that has a mark keeps it.
[[nodiscard]] LazyTensors mark_composite_weights(LazyTensors tensors);

/// The composite weights whose parts the model takes as they are stored.
using KeptAsParts = std::set<const CompositeWeight*>;

/// Whether decode_quantised has anything to look at.
[[nodiscard]] bool may_be_quantised(const LazyTensors& tensors, const KeptAsParts& kept = {});

/// `tensors`, which are from `opened`, with the values of each quantised weight in the place of its
/// codes and scales. A weight that cannot be decoded stays as it is, and its mark says why. Throws
/// CheckpointError for one that is damaged.
[[nodiscard]] LazyTensors decode_quantised(const LazyTensors& tensors,
                                           const OpenedCheckpoint& opened,
                                           const KeptAsParts& kept = {});

/// Whether compute_reparametrised has anything to look at.
[[nodiscard]] bool has_reparametrised(const LazyTensors& tensors, const KeptAsParts& kept = {});

/// The same as decode_quantised, for weights under weight_norm or pruning.
[[nodiscard]] LazyTensors compute_reparametrised(const LazyTensors& tensors,
                                                 const OpenedCheckpoint& opened,
                                                 const KeptAsParts& kept);

/// Gives the parts of each chosen weight under weight_norm the other of PyTorch's two spellings:
/// "weight_g" and "weight_v", or "parametrizations.weight.original0" and "original1".
[[nodiscard]] LazyTensors respell_weight_norms(
    const LazyTensors& tensors, const std::function<bool(const CompositeWeight*)>& is_chosen);

/// For a key, the entry that takes its place, or nothing if it goes.
using TensorChanges = std::unordered_map<std::string, std::optional<LazyTensors::value_type>>;

[[nodiscard]] LazyTensors with_changes(const LazyTensors& tensors, const TensorChanges& changes);

/// Call before saving. Throws CheckpointError if rules have parted codes from their scales, since
/// the new file would then pass for plain fp8.
void refuse_to_save_bare_codes(const LazyTensors& tensors);

/// Call before changing the dtype of a whole set of tensors. Throws CheckpointError if one is
/// quantised, since its codes would then look like values.
void refuse_to_cast_codes(const LazyTensors& tensors);
void refuse_to_cast_codes(const ModuleTree& tree);

}  // namespace bigtorch::detail
