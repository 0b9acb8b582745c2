// Reads a model of either kind into a ModuleTree.

#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>

#include "bigtorch/detail/core/stock_modules.h"
#include "bigtorch/detail/core/torch_internals.h"
#include "bigtorch/module/tree.h"

namespace bigtorch {
namespace {

std::size_t count_nodes(torch::nn::Module& module, int depth) {
  ModuleTree::check_depth(depth);
  const detail::Registry registry = detail::registry_of(module);
  std::size_t count = 1 + registry.parameters.size() + registry.buffers.size();
  for (const auto& item : registry.children) count += count_nodes(*item.value(), depth + 1);
  return count;
}

/// The walk is bound by waits for memory, which overlap if they are asked for before their turn.
void prefetch(torch::nn::Module& module) {
  constexpr std::size_t kCacheLine = 64;
  __builtin_prefetch(module.name().data());
  for (const auto& item : detail::registry_of(module).parameters) {
    const auto* bytes = reinterpret_cast<const char*>(item.value().unsafeGetTensorImpl());
    for (std::size_t at = 0; at < sizeof(c10::TensorImpl); at += kCacheLine)
      __builtin_prefetch(bytes + at, /*for writing=*/1);
  }
}

void add_tensor(ModuleTree& tree, int parent, ModuleTree::Kind kind, const std::string& name,
                const at::Tensor& tensor) {
  if (tensor.defined()) tree.add({.name = name, .kind = kind, .parent = parent, .tensor = tensor});
}

void add_module(ModuleTree& tree, int parent, const std::string& name, torch::nn::Module& module) {
  detail::adopt_members(module);
  const int self =
      tree.add({.name = name, .parent = parent, .class_name = module.name(), .module = &module});
  const detail::Registry registry = detail::registry_of(module);
  for (const auto& item : registry.parameters)
    add_tensor(tree, self, ModuleTree::Kind::kParameter, item.key(), item.value());
  for (auto child = registry.children.begin(); child != registry.children.end(); ++child) {
    if (registry.children.end() - child > 2) prefetch(*child[2].value());
    add_module(tree, self, child->key(), *child->value());
  }
  for (const auto& item : registry.buffers)
    add_tensor(tree, self, ModuleTree::Kind::kBuffer, item.key(), item.value());
}

void add_module(ModuleTree& tree, int parent, const std::string& name,
                const torch::jit::Module& module) {
  const int self = tree.add({.name = name, .parent = parent, .class_name = module.type()->str()});
  for (const auto& item : module.named_parameters(false))
    add_tensor(tree, self, ModuleTree::Kind::kParameter, item.name, item.value);
  for (const auto& item : module.named_children()) add_module(tree, self, item.name, item.value);
  for (const auto& item : module.named_buffers(false))
    add_tensor(tree, self, ModuleTree::Kind::kBuffer, item.name, item.value);
}

/// Freezing turns attributes into constants of the graph, "training" among them.
bool has_frozen_weights(const torch::jit::Module& module) {
  if (module.hasattr("training")) return false;
  for (const auto& method : module.get_methods()) {
    if (!method.function().isGraphFunction()) continue;
    const auto graph = method.graph();
    for (const torch::jit::Node* node : graph->nodes()) {
      if (node->kind() == c10::prim::Constant && node->output()->type()->cast<c10::TensorType>())
        return true;
    }
  }
  return false;
}

/// One entry of a module's registry.
struct Registered {
  torch::nn::Module* module;
  ModuleTree::Kind kind;
  std::string name;
  const at::Tensor* tensor;
};

std::optional<Registered> find_registered(torch::nn::Module& module, std::string_view name) {
  detail::adopt_members(module);
  const detail::Registry registry = detail::registry_of(module);
  const std::string first(name.substr(0, name.find('.')));
  if (first.size() < name.size()) {
    const auto* child = registry.children.find(first);
    return child == nullptr ? std::nullopt
                            : find_registered(**child, name.substr(first.size() + 1));
  }
  const at::Tensor* parameter = registry.parameters.find(first);
  const at::Tensor* tensor = parameter != nullptr ? parameter : registry.buffers.find(first);
  if (tensor == nullptr || !tensor->defined() || !tensor->has_storage()) return std::nullopt;
  return Registered{&module,
                    parameter != nullptr ? ModuleTree::Kind::kParameter : ModuleTree::Kind::kBuffer,
                    first, tensor};
}

/// Appends the other entries that are tied to the first of `group`.
void find_ties(torch::nn::Module& module, std::vector<Registered>& group, int depth) {
  ModuleTree::check_depth(depth);
  const at::Tensor& wanted = *group[0].tensor;
  const auto search = [&](const auto& tensors, ModuleTree::Kind kind) {
    for (const auto& item : tensors) {
      const at::Tensor& tensor = item.value();
      if (&tensor != &wanted && detail::is_tied(tensor, wanted))
        group.push_back({&module, kind, item.key(), &tensor});
    }
  };
  const detail::Registry registry = detail::registry_of(module);
  search(registry.parameters, ModuleTree::Kind::kParameter);
  search(registry.buffers, ModuleTree::Kind::kBuffer);
  for (const auto& item : registry.children) find_ties(*item.value(), group, depth + 1);
}

}  // namespace

ModuleTree ModuleTree::around(ModuleRef model, const std::string& tensor_name, bool with_ties) {
  const auto found =
      model.eager() != nullptr ? find_registered(*model.eager(), tensor_name) : std::nullopt;
  if (!found) return ModuleTree(model);
  std::vector<Registered> group{*found};
  // If no other tensor uses the storage, any tie is this very tensor, and changes with it.
  if (with_ties && !found->tensor->storage().unique()) find_ties(*model.eager(), group, 0);
  ModuleTree tree;
  tree.add({});
  for (const Registered& entry : group) {
    // The search does not keep the paths to the ties, so those go by their last component.
    const std::string path(tree.size() == 1 ? detail::parent_name(tensor_name) : "");
    const int parent = tree.add({.name = path, .parent = 0, .module = entry.module});
    add_tensor(tree, parent, entry.kind, entry.name, *entry.tensor);
  }
  tree.link_ties();
  return tree;
}

ModuleTree::ModuleTree(ModuleRef model) : script_(model.script()) {
  if (model.eager() != nullptr) {
    nodes_.reserve(count_nodes(*model.eager(), 0));
    add_module(*this, -1, "", *model.eager());
  } else {
    add_module(*this, -1, "", *model.script());
    is_frozen_script_ = has_frozen_weights(*model.script());
  }
  link_ties();
}

}  // namespace bigtorch
