#include "bigtorch/detail/load/recurrent.h"

#include <torch/nn/modules/rnn.h>

#include "bigtorch/detail/memory/anchored.h"
#include "bigtorch/detail/weight/hollow.h"

namespace bigtorch::detail {
namespace {

template <class Layer>
void flatten_as(torch::nn::Module* module) {
  auto* layer = dynamic_cast<Layer*>(module);
  if (layer == nullptr) return;
  const std::vector<at::Tensor> weights = layer->all_weights();
  const auto is_ready = [&](const at::Tensor& weight) {
    return weight.is_cuda() && weight.device() == weights[0].device() &&
           backing_as<Hollow>(weight) == nullptr;
  };
  if (!std::all_of(weights.begin(), weights.end(), is_ready)) return;
  const Unintercepted plain;
  layer->flatten_parameters();
  if (!is_marked(weights[0]) || backing_as<Anchored>(weights[0]) != nullptr) return;
  // cuDNN looks for the weights within one storage, so they share one anchor.
  const c10::Storage buffer = anchored(weights[0]).storage();
  for (const at::Tensor& weight : weights) {
    swap_in(weight, marked_view(buffer, weight.scalar_type(), weight.sizes(), weight.strides(),
                                weight.storage_offset()));
  }
}

}  // namespace

void flatten_recurrent_layers(const ModuleTree& tree) {
  if (!at::hasCUDA()) return;
  for (const auto& node : tree.nodes()) {
    flatten_as<torch::nn::LSTMImpl>(node.module);
    flatten_as<torch::nn::GRUImpl>(node.module);
    flatten_as<torch::nn::RNNImpl>(node.module);
  }
}

}  // namespace bigtorch::detail
