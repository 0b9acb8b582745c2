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

[[nodiscard]] BIGTORCH_API std::string to_json(const FlatMetadata& metadata);
[[nodiscard]] BIGTORCH_API FlatMetadata flat_metadata_from_json(std::string_view json);

/// A safetensors file with the buffer as its one tensor. An older file is replaced atomically.
BIGTORCH_API void save_flat_model(const FlatModel& flat, const std::filesystem::path& file);
[[nodiscard]] BIGTORCH_API FlatModel load_flat_model(const std::filesystem::path& file);

/// Points the containers' parameters into the buffer, with no copy. Checks all before changing any.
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

/// The same for a module, which may be empty. Tensors take the buffer's device and stored dtypes.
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

/// The same for a module's parameters and buffers. A tie is stored once.
[[nodiscard]] inline FlatModel flatten_inference_model(ModuleRef model,
                                                       const std::string& policy_name = "") {
  FlatModel flat = detail::flatten(named_module_tensors(model, {.recurse = true}), policy_name);
  detail::restore_module(flat.buffer, flat.metadata, model, /*has_new_values=*/false);
  return flat;
}

}  // namespace bigtorch
