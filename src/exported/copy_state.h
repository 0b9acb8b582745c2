#pragma once

// Copies an exported module's parameters, buffers and constants, for clone().

#include <torch/nn/module.h>

#include <optional>
#include <unordered_map>

#include "bigtorch/module/tree.h"

namespace bigtorch::detail {

class StateCopier {
 public:
  /// Replaces all that `root` has registered by copies of the tree's modules and tensors.
  void copy_registered(const ModuleTree& tree, torch::nn::Module& root,
                       std::optional<c10::Device> device);

  /// The copy of a registered tensor, or else of a constant.
  [[nodiscard]] at::Tensor copy_of(const at::Tensor& tensor);

 private:
  [[nodiscard]] at::Tensor copy_values(const ModuleTree::Node& node, c10::Device device);
  [[nodiscard]] at::Tensor copy_with_storage(const at::Tensor& tensor, c10::Device device);

  std::unordered_map<const c10::TensorImpl*, at::Tensor> tensors_;
  std::unordered_map<const c10::StorageImpl*, c10::Storage> storages_;
};

}  // namespace bigtorch::detail
