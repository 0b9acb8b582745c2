#include "exported/copy_state.h"

#include "bigtorch/detail/core/origin.h"
#include "bigtorch/detail/core/storage.h"
#include "bigtorch/detail/weight/hollow.h"

namespace bigtorch::detail {
namespace {

c10::Device first_accelerator_or_cpu(const ModuleTree& tree) {
  for (const int i : tree.owners()) {
    if (!tree[i].tensor.is_cpu() && !tree[i].tensor.is_meta()) return tree[i].tensor.device();
  }
  return c10::kCPU;
}

}  // namespace

void StateCopier::copy_registered(const ModuleTree& tree, torch::nn::Module& root,
                                  std::optional<c10::Device> device) {
  // Nothing carries an ordinary module's activations from one device to the next.
  const c10::Device target = device.value_or(first_accelerator_or_cpu(tree));
  const Registry old = registry_of(root);
  old.parameters.clear();
  old.buffers.clear();
  old.children.clear();
  std::vector<torch::nn::Module*> modules(tree.size(), &root);
  for (int i = 1; i < tree.size(); ++i) {
    const ModuleTree::Node& node = tree[i];
    torch::nn::Module& parent = *modules[node.parent];
    const std::string key(last_component(node.name));
    if (node.is_module()) {
      if (typeid(*node.module) != typeid(torch::nn::Module))
        fail("cannot clone '", node.name, "', which is no part of the exported program");
      modules[i] =
          parent.register_module(key, std::make_shared<torch::nn::Module>(node.module->name()))
              .get();
      continue;
    }
    const at::Tensor copy =
        node.owner == i ? copy_values(node, target) : copy_of(tree[node.owner].tensor);
    tensors_.emplace(node.tensor.unsafeGetTensorImpl(), copy);
    if (node.is_parameter()) {
      parent.register_parameter(key, copy, node.tensor.requires_grad());
    } else {
      const bool is_computed = was_computed_in_constructor(node.tensor);
      set_origin(parent.register_buffer(key, copy),
                 is_computed ? Origin::kNeverSaved : Origin::kArbitrary);
    }
  }
}

at::Tensor StateCopier::copy_of(const at::Tensor& tensor) {
  at::Tensor& copy = tensors_[tensor.unsafeGetTensorImpl()];
  if (!copy.defined()) copy = copy_with_storage(tensor, tensor.device());
  return copy;
}

at::Tensor StateCopier::copy_values(const ModuleTree::Node& node, c10::Device device) {
  const at::Tensor& tensor = node.tensor;
  if (tensor.is_meta()) return empty_tensor(node.sizes, node.dtype, node.name, tensor.strides());
  if (node.is_buffer() && backing_of(tensor) == nullptr) return copy_with_storage(tensor, device);
  return tensor.to(device, node.dtype, /*non_blocking=*/false, /*copy=*/true);
}

/// Buffers and constants may view one another, and a graph may rely on their offsets.
at::Tensor StateCopier::copy_with_storage(const at::Tensor& tensor, c10::Device device) {
  const c10::Storage& storage = tensor.storage();
  c10::Storage& copy = storages_[storage.unsafeGetStorageImpl()];
  if (!copy) {
    const at::Tensor bytes = view_of(storage, at::kByte, {size_of(storage)});
    copy = bytes.to(device, at::kByte, /*non_blocking=*/false, /*copy=*/true).storage();
  }
  return view_like(tensor, copy);
}

}  // namespace bigtorch::detail
