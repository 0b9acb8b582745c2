#pragma once

// Chooses the dtypes and the codec of each weight that a load fills.

#include <optional>

#include "bigtorch/detail/core/origin.h"
#include "bigtorch/detail/io/fill.h"
#include "bigtorch/detail/weight/codecs.h"
#include "bigtorch/detail/weight/pending.h"
#include "bigtorch/detail/weight/quantize.h"
#include "bigtorch/module/tree.h"
#include "bigtorch/offload/load_options.h"

namespace bigtorch::detail {

[[nodiscard]] inline bool keeps_fp32(const ModuleTree& tree, int owner,
                                     const LoadOptions& options) {
  for (const auto& part : options.keep_in_fp32_modules) {
    for (const int i : tree.group(owner)) {
      if (has_components(tree[i].name, part)) return true;
    }
  }
  return false;
}

/// How to keep a tensor of the checkpoint whose values are wanted in `dtype`, and then at each use
/// in `compute_dtype`.
[[nodiscard]] inline PendingWeight new_weight(const ModuleTree& tree, int owner,
                                              const LazyTensor& source, at::ScalarType dtype,
                                              std::optional<at::ScalarType> compute_dtype,
                                              const LoadOptions& options) {
  const auto& node = tree[owner];
  std::optional<LazyTensor> blocks;
  if (!options.quantize.empty() && node.is_parameter() && c10::isFloatingType(dtype) &&
      !keeps_fp32(tree, owner, options)) {
    blocks = quantized(source, options.quantize, node.name);
  }
  const LazyTensor& kept = blocks ? *blocks : source;
  // A packed weight is never held in `dtype`, so rounding to it first would only lose precision.
  if (compute_dtype && packed_weight(kept)) {
    dtype = *compute_dtype;
    compute_dtype.reset();
  }
  // A model may write to its buffers, so they are never packed.
  PendingWeight weight = PendingWeight::of(node.is_buffer() ? StoredWeight::plain(source, dtype)
                                                            : store(kept, dtype, node.name));
  weight.compute_dtype = compute_dtype;
  weight.is_new = true;
  weight.is_quantized_here = blocks.has_value();
  weight.in_file = weight.in_file && !blocks;
  return weight;
}

/// `source` is the checkpoint's tensor for this tie group. Without one, the group keeps its values.
[[nodiscard]] inline PendingWeight choose_weight(const ModuleTree& tree, int owner,
                                                 const std::optional<LazyTensor>& source,
                                                 const LoadOptions& options) {
  const auto& node = tree[owner];
  if (!source && node.is_buffer()) return present_weight(node.tensor);
  at::ScalarType dtype = node.dtype;
  std::optional<at::ScalarType> compute_dtype;
  const bool keeps_dtype = node.is_buffer() && was_computed_in_constructor(node.tensor);
  if (!keeps_dtype && c10::isFloatingType(dtype) && dtype != at::kFloat4_e2m1fn_x2) {
    const bool takes_stored = options.use_checkpoint_dtype || options.compute_dtype;
    if (takes_stored && source && c10::isFloatingType(source->scalar_type()))
      dtype = source->scalar_type();
    const bool fp32 = keeps_fp32(tree, owner, options);
    dtype = fp32 ? at::kFloat : options.dtype.value_or(dtype);
    const at::ScalarType seen = fp32 ? dtype : options.compute_dtype.value_or(dtype);
    // Anything smaller than a matrix is cheaper to convert once.
    const bool at_use = node.is_parameter() && source && source->dim() > 1 && source->nbytes() > 0;
    if (!at_use) dtype = seen;
    if (seen != dtype) compute_dtype = seen;
  }
  if (!source) {
    PendingWeight weight = present_weight(node.tensor);
    if (weight.visible_dtype() != dtype) weight.decode_as(dtype, node.name);
    return weight;
  }
  PendingWeight weight = new_weight(tree, owner, *source, dtype, compute_dtype, options);
  // Such a matrix, or stack of experts, has nothing to convert. But the CPU multiplies it faster if
  // it is intercepted.
  const bool is_matrices = node.sizes.size() == 2 || node.sizes.size() == 3;
  if ((dtype == at::kBFloat16 || dtype == at::kHalf) && dtype == options.compute_dtype &&
      !weight.is_encoded() && node.is_parameter() && is_matrices && node.bytes() > 0)
    weight.compute_dtype = dtype;
  const auto& parts = weight.stored->parts;
  weight.mapped = options.mmap && node.tensor.is_contiguous() &&
                  std::all_of(parts.begin(), parts.end(),
                              [](const Part& part) { return can_map(part.source, part.dtype); });
  return weight;
}

}  // namespace bigtorch::detail
