#include "adapter/builder.h"

#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include "bigtorch/detail/init/guards.h"

namespace bigtorch::detail {
namespace {

template <class Impl>
bool is_module_of_class(const ModuleTree::Node& node, std::string_view name) {
  return node.class_name == name || dynamic_cast<const Impl*>(node.module) != nullptr;
}

bool is_linear_module(const ModuleTree::Node& node) {
  return is_module_of_class<torch::nn::LinearImpl>(node, "Linear");
}

}  // namespace

std::string factor_key(const std::string& module, bool is_embedding, char letter) {
  const std::string factor =
      is_embedding ? text("lora_embedding_", letter) : text("lora_", letter, ".weight");
  return std::string(kPeftPrefix) + child_name(module, factor);
}

std::pair<Shape, Shape> factor_sizes(Shape weight, bool transposed, std::int64_t rank) {
  if (transposed) std::swap(weight[0], weight[1]);
  Shape b(weight.size(), 1);
  b[0] = weight[0];
  b[1] = weight[0] = rank;
  return {weight, b};
}

AdapterBuilder::AdapterBuilder(const ModuleTree& tree, std::string config,
                               const std::string& config_origin, std::string origin, bool trainable)
    : tree_(tree),
      config_(config, config_origin),
      origin_(std::move(origin)),
      trainable_(trainable) {
  require_no_init_guard();
  state_.config = std::move(config);
  state_.dropout = config_.dropout;
  for (int i = 0; i < tree.size(); ++i) {
    nodes_.emplace(tree[i].name, i);
    if (!tree[i].is_module())
      state_.model.emplace(tree[i].tensor.unsafeGetTensorImpl(), weak_tensor(tree[i].tensor));
  }
}

int AdapterBuilder::find(const std::string& name) const {
  const auto found = nodes_.find(name);
  return found == nodes_.end() ? -1 : found->second;
}

int AdapterBuilder::weight_in(int module) const {
  // The second is MultiheadAttention's.
  for (const char* name : {"weight", "in_proj_weight"}) {
    const int node = find(child_name(tree_[module].name, name));
    if (node >= 0 && tree_[node].sizes.size() >= 2 && at::isFloatingType(tree_[node].dtype))
      return node;
  }
  return -1;
}

bool AdapterBuilder::is_embedding(int module) const {
  return is_module_of_class<torch::nn::EmbeddingImpl>(tree_[module], "Embedding");
}

bool AdapterBuilder::is_transposed(int module) const {
  if (is_linear_module(tree_[module]) || tree_[weight_in(module)].sizes.size() > 2) return false;
  return tree_[module].class_name == "Conv1D" || is_embedding(module) || config_.fan_in_fan_out;
}

bool AdapterBuilder::orientation(int module, const LoraFactors& factors) const {
  const ModuleTree::Node& weight = tree_[weight_in(module)];
  const at::Tensor& a = factors.a;
  const at::Tensor& b = factors.b;
  const bool for_embedding = factors.is_embedding;
  const auto fits = [&](bool transposed) {
    const auto sizes = factor_sizes(weight.sizes, transposed, a.dim() > 0 ? a.size(0) : 0);
    return a.sizes() == at::IntArrayRef(sizes.first) && b.sizes() == at::IntArrayRef(sizes.second);
  };
  const bool expected = for_embedding || is_transposed(module);
  // PEFT too overrules a config whose fan_in_fan_out does not suit a module.
  const bool may_differ =
      !for_embedding && weight.sizes.size() == 2 && !is_linear_module(tree_[module]);
  if (!fits(expected) && !(may_differ && fits(!expected))) {
    refuse("the factors of '", factors.module, "' have the shapes ", a.sizes(), " and ", b.sizes(),
           ", which do not fit '", weight.name, "' of shape ", at::IntArrayRef(weight.sizes),
           ". The adapter may be for another model");
  }
  return fits(expected) ? expected : !expected;
}

std::optional<WeightUse> AdapterBuilder::use_by_ties(int node, bool for_embedding) const {
  std::optional<WeightUse> use;
  const ModuleTree::Node& module = tree_[tree_[node].parent];
  for (const int tied : tree_.group(node)) {
    const int other = tree_[tied].parent;
    if (tied == node || (module.module != nullptr && module.module == tree_[other].module))
      continue;
    if (!(for_embedding ? is_linear_module(tree_[other]) : is_embedding(other))) {
      refuse("'", tree_[node].name, "' is tied to '", tree_[tied].name,
             "', and their uses cannot be told apart. Only a Linear and an Embedding may share a "
             "weight that an adapter changes");
    }
    use = for_embedding ? WeightUse::kProduct : WeightUse::kLookup;
  }
  return use;
}

AdapterTarget& AdapterBuilder::add_target(int node) {
  if (tree_[node].tensor.is_meta())
    fail("'", tree_[node].name, "' has no data: load and dispatch the model before its adapter");
  state_.targets.push_back({tree_[node].name, weak_tensor(tree_[node].tensor)});
  return state_.targets.back();
}

void AdapterBuilder::add_factors(int module, const LoraFactors& factors) {
  const int node = weight_in(module);
  const bool transposed = orientation(module, factors);
  // The out_proj of a MultiheadAttention has the rank and the alpha of its parent.
  const std::string configured = factors.module.substr(0, factors.module.find(kPeftWrapped));
  const std::int64_t rank = factors.a.size(0);
  if (rank == 0 || static_cast<double>(rank) != config_.rank(configured)) {
    refuse("the factors of '", factors.module, "' have rank ", rank, ", but the config gives it ",
           config_.rank(configured), ", so its scale is not known");
  }
  const std::optional<WeightUse> tied = use_by_ties(node, factors.is_embedding);
  AdapterTarget& target = add_target(node);
  // A model may use its embedding as the head, with no module for that. PEFT leaves it alone.
  target.exempt = factors.is_embedding ? WeightUse::kProduct : tied;
  target.scale = config_.scale(configured);
  target.transposed = transposed;
  target.is_embedding = factors.is_embedding;
  const auto keep = [&](const at::Tensor& values, char letter) {
    // As in PEFT, an adapter of a narrower model computes in fp32.
    const at::ScalarType dtype = tree_[node].dtype == at::kDouble ? at::kDouble : at::kFloat;
    at::Tensor tensor = values.to(tree_[node].tensor.device(), dtype).set_requires_grad(trainable_);
    state_.tensors.set(factor_key(factors.module, factors.is_embedding, letter), tensor);
    return tensor;
  };
  // A lookup picks columns of `a`, so each is kept in one piece.
  target.a = keep(factors.is_embedding ? factors.a.t().contiguous().t().detach() : factors.a, 'A');
  target.b = keep(factors.b, 'B');
}

void AdapterBuilder::add_replacement(int node, const std::string& key, const at::Tensor& values,
                                     bool unties) {
  const ModuleTree::Node& tensor = tree_[node];
  const std::optional<WeightUse> tied =
      unties ? use_by_ties(node, is_embedding(tensor.parent)) : std::nullopt;
  AdapterTarget& target = add_target(node);
  target.exempt = tied;
  target.replacement = values.to(tensor.tensor.device(), tensor.dtype);
  if (unties && tensor.is_parameter() && values.is_floating_point())
    target.replacement.set_requires_grad(trainable_);
  state_.tensors.set(key, target.replacement);
}

Adapter AdapterBuilder::finish() && {
  // A fused graph would read the weights, or work out its gradients, without the dispatcher.
  if (tree_.script() != nullptr) turn_off_fusion(*tree_.script());
  return Adapter(std::make_shared<AdapterState>(std::move(state_)));
}

}  // namespace bigtorch::detail
