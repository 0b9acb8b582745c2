#pragma once

// The files in fixtures/traps, as tests/python/make_trap_fixtures.py writes them.

#include "support/models.h"

namespace bigtorch {

inline fs::path trap(const std::string& name) { return fixture("traps/" + name); }

inline StateDict linear_weights() {
  return {{"0.weight", torch::arange(6.0).view({2, 3}) / 4}, {"0.bias", -torch::ones({2})}};
}

/// A module with one parameter of zeros for each tensor, under the same dotted name.
inline ModulePtr model_like(const StateDict& tensors) {
  auto root = std::make_shared<nn::Module>();
  for (const auto& [name, tensor] : tensors) {
    ModulePtr module = root;
    std::size_t start = 0;
    for (auto dot = name.find('.'); dot != std::string::npos; dot = name.find('.', start)) {
      const std::string child = name.substr(start, dot - start);
      module = module->named_children().contains(child)
                   ? module->named_children()[child]
                   : module->register_module(child, std::make_shared<nn::Module>());
      start = dot + 1;
    }
    module->register_parameter(name.substr(start), torch::zeros_like(tensor), false);
  }
  return root;
}

/// What a model that is shaped like `like` holds after the load.
inline StateDict loaded_like(const StateDict& like, const fs::path& file,
                             const LoadOptions& options = {}) {
  const ModulePtr model = model_like(like);
  load_checkpoint_in_model(model, file, options);
  return state_dict(model);
}

inline StateDict loaded_linear(const fs::path& file, const LoadOptions& options = {}) {
  return loaded_like(linear_weights(), file, options);
}

}  // namespace bigtorch
