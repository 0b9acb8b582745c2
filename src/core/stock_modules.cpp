// What we know of LibTorch's own module classes.

#include "bigtorch/detail/core/stock_modules.h"

#include <torch/nn/modules.h>

namespace bigtorch::detail {
namespace {

namespace nn = torch::nn;

template <class... Classes>
struct ClassList {
  /// Calls `visit` with the module as the first of the classes that it is.
  template <class Visit>
  static void visit(nn::Module& module, const Visit& visit) {
    const auto as = [&](auto* typed) { return typed != nullptr && (visit(*typed), true); };
    (void)(as(dynamic_cast<Classes*>(&module)) || ...);
  }
};

/// The classes that have parameters.
using LayerClasses =
    ClassList<nn::LinearImpl, nn::LayerNormImpl, nn::EmbeddingImpl, nn::EmbeddingBagImpl,
              nn::BilinearImpl, nn::Conv1dImpl, nn::Conv2dImpl, nn::Conv3dImpl,
              nn::ConvTranspose1dImpl, nn::ConvTranspose2dImpl, nn::ConvTranspose3dImpl,
              nn::BatchNorm1dImpl, nn::BatchNorm2dImpl, nn::BatchNorm3dImpl, nn::InstanceNorm1dImpl,
              nn::InstanceNorm2dImpl, nn::InstanceNorm3dImpl, nn::GroupNormImpl, nn::PReLUImpl,
              nn::MultiheadAttentionImpl, nn::RNNImpl, nn::LSTMImpl, nn::GRUImpl, nn::RNNCellImpl,
              nn::LSTMCellImpl, nn::GRUCellImpl>;

/// The classes that have only buffers.
using LossClasses = ClassList<nn::NLLLossImpl, nn::CrossEntropyLossImpl, nn::BCEWithLogitsLossImpl>;

/// The classes that keep submodules with tensors as public members.
using ParentClasses =
    ClassList<nn::MultiheadAttentionImpl, nn::TransformerEncoderLayerImpl,
              nn::TransformerDecoderLayerImpl, nn::TransformerEncoderImpl,
              nn::TransformerDecoderImpl, nn::TransformerImpl, nn::AdaptiveLogSoftmaxWithLossImpl>;

// Each member is registered under its own name.
#define BIGTORCH_VISIT_MEMBER(registry, member) \
  if constexpr (requires { stock.member; }) visit(registry, #member, stock.member)

/// Calls `visit(registry, name, member)` for each tensor that is a public member.
template <class Visit>
void for_each_tensor_member(nn::Module& module, const Visit& visit) {
  const Registry all = registry_of(module);
  if (all.parameters.is_empty() && all.buffers.is_empty()) return;
  LayerClasses::visit(module, [&](auto& stock) {
    BIGTORCH_VISIT_MEMBER(all.parameters, weight);
    BIGTORCH_VISIT_MEMBER(all.parameters, bias);
    BIGTORCH_VISIT_MEMBER(all.parameters, weight_ih);
    BIGTORCH_VISIT_MEMBER(all.parameters, weight_hh);
    BIGTORCH_VISIT_MEMBER(all.parameters, bias_ih);
    BIGTORCH_VISIT_MEMBER(all.parameters, bias_hh);
    BIGTORCH_VISIT_MEMBER(all.parameters, in_proj_weight);
    BIGTORCH_VISIT_MEMBER(all.parameters, in_proj_bias);
    BIGTORCH_VISIT_MEMBER(all.parameters, q_proj_weight);
    BIGTORCH_VISIT_MEMBER(all.parameters, k_proj_weight);
    BIGTORCH_VISIT_MEMBER(all.parameters, v_proj_weight);
    BIGTORCH_VISIT_MEMBER(all.parameters, bias_k);
    BIGTORCH_VISIT_MEMBER(all.parameters, bias_v);
    BIGTORCH_VISIT_MEMBER(all.buffers, running_mean);
    BIGTORCH_VISIT_MEMBER(all.buffers, running_var);
    BIGTORCH_VISIT_MEMBER(all.buffers, num_batches_tracked);
  });
  if (all.buffers.is_empty()) return;
  LossClasses::visit(module, [&](auto& stock) {
    BIGTORCH_VISIT_MEMBER(all.buffers, weight);
    BIGTORCH_VISIT_MEMBER(all.buffers, pos_weight);
  });
}

/// The same for submodules.
template <class Visit>
void for_each_module_member(nn::Module& module, const Visit& visit) {
  auto& children = registry_of(module).children;
  if (children.is_empty()) return;
  ParentClasses::visit(module, [&](auto& stock) {
    BIGTORCH_VISIT_MEMBER(children, out_proj);
    BIGTORCH_VISIT_MEMBER(children, self_attn);
    BIGTORCH_VISIT_MEMBER(children, multihead_attn);
    BIGTORCH_VISIT_MEMBER(children, linear1);
    BIGTORCH_VISIT_MEMBER(children, linear2);
    BIGTORCH_VISIT_MEMBER(children, norm1);
    BIGTORCH_VISIT_MEMBER(children, norm2);
    BIGTORCH_VISIT_MEMBER(children, norm3);
    BIGTORCH_VISIT_MEMBER(children, layers);
    BIGTORCH_VISIT_MEMBER(children, norm);
    BIGTORCH_VISIT_MEMBER(children, encoder);
    BIGTORCH_VISIT_MEMBER(children, decoder);
    BIGTORCH_VISIT_MEMBER(children, head);
    BIGTORCH_VISIT_MEMBER(children, tail);
  });
}

#undef BIGTORCH_VISIT_MEMBER

/// A search that builds no key, since this runs for each tensor of a model.
template <class Value>
Value* entry_named(torch::OrderedDict<std::string, Value>& registry, std::string_view name) {
  for (auto& item : registry) {
    if (item.key() == name) return &item.value();
  }
  return nullptr;
}

}  // namespace

void adopt_members(torch::nn::Module& module) {
  for_each_tensor_member(module, [](auto& registry, const char* name, const at::Tensor& member) {
    at::Tensor* registered = entry_named(registry, name);
    if (registered == nullptr && member.defined()) registry.insert(name, member);
    if (registered != nullptr && !registered->is_same(member)) *registered = member;
  });
  for_each_module_member(module, [](auto& registry, const char* name, const auto& member) {
    std::shared_ptr<nn::Module>* registered = entry_named(registry, name);
    if (member.is_empty()) {
      if (registered != nullptr) registry.erase(name);
    } else if (registered == nullptr) {
      registry.insert(name, std::shared_ptr<nn::Module>(member.ptr()));
    } else if (*registered != member.ptr()) {
      *registered = member.ptr();
    }
  });
}

bool assign_member(torch::nn::Module& module, const std::string& name, const at::Tensor& value) {
  bool found = false;
  for_each_tensor_member(module, [&](auto& registry, const char* candidate, at::Tensor& member) {
    if (candidate != name) return;
    registry[name] = member = value;
    found = true;
  });
  return found;
}

Reset stock_reset(torch::nn::Module& module) {
  Reset reset;
  LayerClasses::visit(module, [&](auto& stock) {
    reset = [typed = &stock] {
      if constexpr (requires { typed->reset_parameters(); }) {
        typed->reset_parameters();
      } else if constexpr (requires { typed->_reset_parameters(); }) {
        typed->_reset_parameters();
      } else {
        typed->weight.fill_(typed->options.init());
      }
    };
  });
  return reset;
}

}  // namespace bigtorch::detail
