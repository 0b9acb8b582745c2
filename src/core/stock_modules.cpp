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

using StockClasses =
    ClassList<nn::LinearImpl, nn::LayerNormImpl, nn::EmbeddingImpl, nn::EmbeddingBagImpl,
              nn::BilinearImpl, nn::Conv1dImpl, nn::Conv2dImpl, nn::Conv3dImpl,
              nn::ConvTranspose1dImpl, nn::ConvTranspose2dImpl, nn::ConvTranspose3dImpl,
              nn::BatchNorm1dImpl, nn::BatchNorm2dImpl, nn::BatchNorm3dImpl, nn::InstanceNorm1dImpl,
              nn::InstanceNorm2dImpl, nn::InstanceNorm3dImpl, nn::GroupNormImpl, nn::PReLUImpl,
              nn::MultiheadAttentionImpl, nn::RNNImpl, nn::LSTMImpl, nn::GRUImpl, nn::RNNCellImpl,
              nn::LSTMCellImpl, nn::GRUCellImpl>;

/// Calls `visit(name, member, registered)` for each parameter that is also a public member.
template <class Visit>
void for_each_member(nn::Module& module, const Visit& visit) {
  auto& parameters = registry_of(module).parameters;
  if (parameters.is_empty()) return;
  const auto pair = [&](std::string_view name, at::Tensor& member) {
    for (auto& item : parameters) {
      if (item.key() == name) return visit(item.key(), member, item.value());
    }
  };
  StockClasses::visit(module, [&](auto& stock) {
    if constexpr (requires { stock.weight; }) pair("weight", stock.weight);
    if constexpr (requires { stock.bias; }) pair("bias", stock.bias);
    if constexpr (requires { stock.weight_ih; }) {
      pair("weight_ih", stock.weight_ih);
      pair("weight_hh", stock.weight_hh);
      pair("bias_ih", stock.bias_ih);
      pair("bias_hh", stock.bias_hh);
    }
    if constexpr (requires { stock.in_proj_weight; }) {
      pair("in_proj_weight", stock.in_proj_weight);
      pair("in_proj_bias", stock.in_proj_bias);
      pair("q_proj_weight", stock.q_proj_weight);
      pair("k_proj_weight", stock.k_proj_weight);
      pair("v_proj_weight", stock.v_proj_weight);
      pair("bias_k", stock.bias_k);
      pair("bias_v", stock.bias_v);
    }
  });
}

}  // namespace

void adopt_members(torch::nn::Module& module) {
  for_each_member(module, [](const std::string&, const at::Tensor& member, at::Tensor& registered) {
    if (!registered.is_same(member)) registered = member;
  });
}

void assign_member(torch::nn::Module& module, const std::string& name, const at::Tensor& value) {
  for_each_member(module,
                  [&](const std::string& candidate, at::Tensor& member, at::Tensor& registered) {
                    if (candidate == name) registered = member = value;
                  });
}

Reset stock_reset(torch::nn::Module& module) {
  Reset reset;
  StockClasses::visit(module, [&](auto& stock) {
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
