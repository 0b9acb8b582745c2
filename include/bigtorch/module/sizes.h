#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "bigtorch/module/tree.h"

namespace bigtorch {

using SpecialDtypes = std::map<std::string, at::ScalarType>;

struct SizeOptions {
  /// Counts floating-point tensors at this dtype, where it is narrower than their own.
  std::optional<at::ScalarType> dtype{};
  /// Counts the named tensors at these dtypes.
  SpecialDtypes special_dtypes{};
  bool buffers_only = false;
};

namespace detail {

/// Bytes under each node. A tied tensor counts under its first name.
[[nodiscard]] inline std::vector<std::int64_t> node_sizes(const ModuleTree& tree,
                                                          const SizeOptions& options = {}) {
  std::vector<std::int64_t> sizes(tree.size());
  for (int i = tree.size() - 1; i > 0; --i) {
    const auto& node = tree[i];
    if (node.owner == i && (node.is_buffer() || !options.buffers_only)) {
      sizes[i] = node.bytes();
      if (const auto special = options.special_dtypes.find(node.name);
          special != options.special_dtypes.end()) {
        sizes[i] = byte_size(node.sizes, special->second);
      } else if (options.dtype && c10::isFloatingType(node.dtype)) {
        sizes[i] = std::min(sizes[i], byte_size(node.sizes, *options.dtype));
      }
    }
    sizes[node.parent] += sizes[i];
  }
  return sizes;
}

/// Whether each node is one of `tensors` or lies above one.
[[nodiscard]] inline std::vector<bool> nodes_above(const ModuleTree& tree,
                                                   const std::vector<int>& tensors) {
  std::vector<bool> above(tree.size());
  for (const int tensor : tensors) {
    for (int i = tensor; i >= 0 && !above[i]; i = tree[i].parent) above[i] = true;
  }
  return above;
}

/// A planner may place the members of such a module apart.
[[nodiscard]] inline bool is_splittable(const ModuleTree& tree, int index,
                                        const std::vector<std::string>& no_split) {
  const auto members = tree.members(index);
  return std::any_of(members.begin(), members.end(), [&](int i) { return tree[i].is_module(); }) &&
         !tree.has_class(index, no_split);
}

/// What cannot be split, in order: leaf and no-split modules, and the root's own tensors.
[[nodiscard]] inline std::vector<int> layers_of(const ModuleTree& tree,
                                                const std::vector<std::string>& no_split) {
  std::vector<int> layers;
  for (int i = 1; i < tree.size();) {
    if (is_splittable(tree, i, no_split)) {
      ++i;
      continue;
    }
    if (tree[i].is_module() || tree[i].parent == 0) layers.push_back(i);
    i = tree[i].end;
  }
  return layers;
}

}  // namespace detail

/// Bytes under each module and tensor name; "" is the whole model.
[[nodiscard]] inline std::map<std::string, std::int64_t> compute_module_sizes(
    ModuleRef model, const SizeOptions& options = {}) {
  const ModuleTree tree(model);
  const auto sizes = detail::node_sizes(tree, options);
  std::vector<int> counted = tree.owners();
  std::erase_if(counted, [&](int i) { return options.buffers_only && !tree[i].is_buffer(); });
  const auto listed = detail::nodes_above(tree, counted);
  std::map<std::string, std::int64_t> result{{"", sizes[0]}};
  for (int i = 1; i < tree.size(); ++i) {
    if (listed[i]) result.emplace(tree[i].name, sizes[i]);
  }
  return result;
}

[[nodiscard]] inline std::int64_t compute_module_total_buffer_size(ModuleRef model,
                                                                   SizeOptions options = {}) {
  options.buffers_only = true;
  return detail::node_sizes(ModuleTree(model), options)[0];
}

struct LayerSizeOptions {
  /// Classes whose instances count as one layer.
  std::vector<std::string> no_split_module_classes{};
  std::optional<at::ScalarType> dtype{};
  SpecialDtypes special_dtypes{};
};

struct LargestLayer {
  std::int64_t size = 0;
  /// Every layer of that size.
  std::vector<std::string> names{};
};

[[nodiscard]] inline LargestLayer get_max_layer_size(ModuleRef model,
                                                     const LayerSizeOptions& options = {}) {
  const ModuleTree tree(model);
  const auto sizes = detail::node_sizes(tree, {options.dtype, options.special_dtypes});
  LargestLayer result;
  for (const int layer : detail::layers_of(tree, options.no_split_module_classes)) {
    if (sizes[layer] > result.size) result = {sizes[layer]};
    if (sizes[layer] == result.size) result.names.push_back(tree[layer].name);
  }
  return result;
}

struct MaximumSizes {
  std::int64_t total_size = 0;
  LargestLayer largest_layer{};
};

[[nodiscard]] inline MaximumSizes calculate_maximum_sizes(ModuleRef model,
                                                          const LayerSizeOptions& options = {}) {
  return {detail::node_sizes(ModuleTree(model), {options.dtype, options.special_dtypes})[0],
          get_max_layer_size(model, options)};
}

}  // namespace bigtorch
