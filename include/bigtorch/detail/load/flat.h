#pragma once

// Lays tensors out in one buffer, and finds them there again.

#include <span>
#include <string>
#include <vector>

#include "bigtorch/detail/core/storage.h"
#include "bigtorch/flat/container.h"
#include "bigtorch/flat/model.h"

namespace bigtorch::detail {

inline constexpr std::int64_t kFlatAlignment = 256;

/// A view of the buffer for each entry. Throws if one does not lie within it.
[[nodiscard]] inline StateDict flat_views(const at::Tensor& buffer, const FlatMetadata& metadata) {
  if (!buffer.defined() || buffer.scalar_type() != at::kByte || buffer.dim() != 1 ||
      !buffer.is_contiguous()) {
    fail("a flat buffer is a contiguous, one-dimensional uint8 tensor");
  }
  StateDict views;
  for (const auto& [name, entry] : metadata.tensors) {
    const std::int64_t element = dtype_byte_size(entry.dtype);
    const auto span = checked_extent(entry.sizes, entry.strides);
    if (!span || entry.offset < 0 || entry.offset > buffer.numel() - *span * element) {
      fail<CheckpointError>("'", name, "' does not lie within the flat buffer of ",
                            grouped(buffer.numel()), " bytes");
    }
    const std::int64_t start = buffer.storage_offset() + entry.offset;
    if (start % element != 0)
      fail<CheckpointError>("'", name, "' is not aligned in the flat buffer");
    views.set(name,
              view_of(buffer.storage(), entry.dtype, entry.sizes, entry.strides, start / element));
  }
  return views;
}

[[nodiscard]] inline at::Tensor flat_buffer(std::int64_t bytes, c10::Device device) {
  return view_of(allocate(device, bytes), at::kByte, {bytes});
}

/// Copies the tensors into a new buffer on the device of the first. Strides are kept, but for gaps
/// and overlaps.
[[nodiscard]] inline FlatModel flatten(const StateDict& tensors, const std::string& policy) {
  FlatModel flat{.metadata = {.policy = policy}};
  std::vector<std::pair<std::int64_t, std::int64_t>> padding;
  std::int64_t bytes = 0;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.is_meta()) fail("'", name, "' has no data: it is on the meta device");
    const Shape dense = dense_strides(tensor.sizes());
    const at::IntArrayRef strides =
        tensor.is_non_overlapping_and_dense() ? tensor.strides() : at::IntArrayRef(dense);
    flat.metadata.tensors.set(name,
                              {bytes, tensor.scalar_type(), tensor.sizes().vec(), strides.vec()});
    const std::int64_t end = bytes + static_cast<std::int64_t>(tensor.nbytes());
    bytes = round_up(end, kFlatAlignment);
    if (bytes > end) padding.emplace_back(end, bytes);
  }
  flat.buffer = flat_buffer(bytes, tensors.empty() ? c10::kCPU : tensors.begin()->second.device());
  // The buffer may be saved, so it must not carry what its memory held before.
  for (const auto& [begin, end] : padding) flat.buffer.slice(0, begin, end).zero_();
  for (const auto& [name, view] : flat_views(flat.buffer, flat.metadata))
    view.copy_(tensors.at(name).detach());
  return flat;
}

/// Visits each container with the prefix of its names.
template <class Visit>
void for_each_container(std::span<LayerContainer> layers, LayerContainer& others,
                        const Visit& visit) {
  for (std::size_t i = 0; i < layers.size(); ++i) visit(layers[i], text("layers.", i, "."));
  visit(others, "non_transformer.");
}

inline void require_same_names(const std::vector<std::string>& names,
                               const FlatMetadata& metadata) {
  for (const auto& name : names) {
    if (!metadata.tensors.contains(name))
      fail<CheckpointError>("the flat model lacks '", name, "'");
  }
  if (names.size() != metadata.tensors.size()) {
    fail<CheckpointError>("the flat model has ", metadata.tensors.size(), " tensors, but ",
                          names.size(), " are expected");
  }
}

/// Points a module's tensors into the buffer. It checks all of them before changing any.
inline void restore_module(const at::Tensor& buffer, const FlatMetadata& metadata, ModuleRef model,
                           bool has_new_values) {
  const ModuleTree tree(model);
  std::vector<std::string> names;
  for (const int i : tree.owners()) names.push_back(tree[i].name);
  require_same_names(names, metadata);
  const StateDict views = flat_views(buffer, metadata);
  for (const int i : tree.owners()) {
    const at::IntArrayRef sizes = views.at(tree[i].name).sizes();
    if (sizes == tree[i].tensor.sizes()) continue;
    fail<CheckpointError>("'", tree[i].name, "' has shape ", sizes, " in the flat model and ",
                          tree[i].tensor.sizes(), " in the module");
  }
  std::vector<Replacement> replacements;
  for (const int i : tree.owners())
    replacements.push_back({i, views.at(tree[i].name), has_new_values, /*must_share=*/true});
  replace_groups(tree, replacements);
  for (const auto& node : tree.nodes()) {
    if (!node.is_module()) note_flat_buffer(node.tensor);
  }
}

}  // namespace bigtorch::detail
