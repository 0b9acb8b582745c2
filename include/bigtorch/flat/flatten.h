#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "bigtorch/detail/core/api.h"
#include "bigtorch/detail/load/flat.h"
#include "bigtorch/flat/container.h"
#include "bigtorch/flat/model.h"

namespace bigtorch {

/// Writes a flat buffer's layout as JSON.
[[nodiscard]] BIGTORCH_API std::string to_json(const FlatMetadata& metadata);
/// Reads the JSON that to_json writes.
[[nodiscard]] BIGTORCH_API FlatMetadata flat_metadata_from_json(std::string_view json);

/// Writes a safetensors file with the buffer as its one tensor. An older file is replaced
/// atomically.
BIGTORCH_API void save_flat_model(const FlatModel& flat, const std::filesystem::path& file);
/// Reads the file that save_flat_model writes.
[[nodiscard]] BIGTORCH_API FlatModel load_flat_model(const std::filesystem::path& file);

/// Points the containers' parameters into the buffer, with no copy. It checks all of them before it
/// changes any.
inline void restore_inference_model(const at::Tensor& buffer, const FlatMetadata& metadata,
                                    std::span<LayerContainer> transformer_containers,
                                    LayerContainer& non_transformer_container) {
  std::vector<std::string> names;
  detail::for_each_container(transformer_containers, non_transformer_container,
                             [&](const auto& container, const std::string& prefix) {
                               for (const auto& name : container.parameter_names())
                                 names.push_back(prefix + name);
                             });
  detail::require_same_names(names, metadata);
  const StateDict views = detail::flat_views(buffer, metadata);
  detail::for_each_container(
      transformer_containers, non_transformer_container,
      [&](auto& container, const std::string& prefix) { container.adopt(views, prefix); });
}

/// Points a module's tensors into the buffer. The module may be empty. Its tensors take the
/// buffer's device and the stored dtypes.
inline void restore_inference_model(const at::Tensor& buffer, const FlatMetadata& metadata,
                                    ModuleRef model) {
  detail::restore_module(buffer, metadata, model, /*has_new_values=*/true);
}

/// Moves every parameter into one buffer, each aligned to 256 bytes.
[[nodiscard]] inline FlatModel flatten_inference_model(
    std::span<LayerContainer> transformer_containers, LayerContainer& non_transformer_container,
    const std::string& policy_name = "") {
  StateDict tensors;
  detail::for_each_container(transformer_containers, non_transformer_container,
                             [&](const auto& container, const std::string& prefix) {
                               for (const auto& name : container.parameter_names())
                                 tensors.set(prefix + name, container[name]);
                             });
  FlatModel flat = detail::flatten(tensors, policy_name);
  restore_inference_model(flat.buffer, flat.metadata, transformer_containers,
                          non_transformer_container);
  return flat;
}

/// Moves a module's parameters and buffers into one buffer. Tied tensors are stored once.
[[nodiscard]] inline FlatModel flatten_inference_model(ModuleRef model,
                                                       const std::string& policy_name = "") {
  FlatModel flat = detail::flatten(named_module_tensors(model, {.recurse = true}), policy_name);
  detail::restore_module(flat.buffer, flat.metadata, model, /*has_new_values=*/false);
  return flat;
}

}  // namespace bigtorch
