#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "bigtorch/detail/plan/sizes.h"
#include "bigtorch/module/tree.h"

namespace bigtorch {

/// A dtype for each of some tensors, by full name.
using SpecialDtypes = std::map<std::string, at::ScalarType>;

/// Options for compute_module_sizes and compute_module_total_buffer_size.
struct SizeOptions {
  /// Counts floating-point tensors at this dtype, where it is narrower than their own.
  std::optional<at::ScalarType> dtype{};
  /// Counts the named tensors at these dtypes.
  SpecialDtypes special_dtypes{};
  /// Whether parameters are left out.
  bool buffers_only = false;
};

/// Returns the bytes under each module and tensor name, where "" is the whole model. A tied tensor
/// counts under its first name.
[[nodiscard]] inline std::map<std::string, std::int64_t> compute_module_sizes(
    ModuleRef model, const SizeOptions& options = {}) {
  const ModuleTree tree(model);
  const auto sizes =
      detail::node_sizes(tree, options.dtype, options.special_dtypes, options.buffers_only);
  std::vector<int> counted = tree.owners();
  std::erase_if(counted, [&](int i) { return options.buffers_only && !tree[i].is_buffer(); });
  const auto listed = detail::nodes_above(tree, counted);
  std::map<std::string, std::int64_t> result{{"", sizes[0]}};
  for (int i = 1; i < tree.size(); ++i) {
    if (listed[i]) result.emplace(tree[i].name, sizes[i]);
  }
  return result;
}

/// Returns the bytes of all the model's buffers.
[[nodiscard]] inline std::int64_t compute_module_total_buffer_size(
    ModuleRef model, const SizeOptions& options = {}) {
  return detail::node_sizes(ModuleTree(model), options.dtype, options.special_dtypes,
                            /*buffers_only=*/true)[0];
}

/// Options for get_max_layer_size and calculate_maximum_sizes.
struct LayerSizeOptions {
  /// Classes whose instances count as one layer.
  std::vector<std::string> no_split_module_classes{};
  /// As in SizeOptions::dtype.
  std::optional<at::ScalarType> dtype{};
  /// As in SizeOptions::special_dtypes.
  SpecialDtypes special_dtypes{};
};

/// The result of get_max_layer_size.
struct LargestLayer {
  /// The layer's size in bytes.
  std::int64_t size = 0;
  /// Every layer of that size.
  std::vector<std::string> names{};
};

/// Finds the largest layer. A layer is a module without submodules, a module of a no-split class,
/// or one of the root's own tensors.
[[nodiscard]] inline LargestLayer get_max_layer_size(ModuleRef model,
                                                     const LayerSizeOptions& options = {}) {
  const ModuleTree tree(model);
  const auto sizes = detail::node_sizes(tree, options.dtype, options.special_dtypes);
  LargestLayer result;
  for (const int layer : detail::layers_of(tree, options.no_split_module_classes)) {
    if (sizes[layer] > result.size) result = {sizes[layer]};
    if (sizes[layer] == result.size) result.names.push_back(tree[layer].name);
  }
  return result;
}

/// The result of calculate_maximum_sizes.
struct MaximumSizes {
  /// The whole model's size in bytes.
  std::int64_t total_size = 0;
  /// What get_max_layer_size returns.
  LargestLayer largest_layer{};
};

/// Returns the size of the model and of its largest layer.
[[nodiscard]] inline MaximumSizes calculate_maximum_sizes(ModuleRef model,
                                                          const LayerSizeOptions& options = {}) {
  return {detail::node_sizes(ModuleTree(model), options.dtype, options.special_dtypes)[0],
          get_max_layer_size(model, options)};
}

}  // namespace bigtorch
