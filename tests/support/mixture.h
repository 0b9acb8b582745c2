#pragma once

#include "support/models.h"

namespace bigtorch {

/// 32 experts of which each token uses two, as separate modules or as one stacked tensor.
struct Mixture : nn::Module {
  static constexpr std::int64_t kWidth = 128;
  static constexpr std::int64_t kExpertBytes = 4 * kWidth * 4 * kWidth * 2;

  explicit Mixture(bool stacked) {
    const ModulePtr experts = register_module("experts", group({}));
    const auto weights = [&](nn::Module& owner, std::vector<std::int64_t> shape) {
      shape.insert(shape.end(), {4 * kWidth, kWidth});
      up.push_back(owner.register_parameter("up", torch::randn(shape) * 0.1));
      down.push_back(owner.register_parameter("down", torch::randn(shape) * 0.1));
    };
    if (stacked) weights(*experts, {32});
    for (int i = 0; !stacked && i < 32; ++i)
      weights(*experts->register_module(std::to_string(i), group({})), {});
  }

  at::Tensor forward(const at::Tensor& x) {
    return with_experts(x, std::get<1>(router(x).topk(2)));
  }

  at::Tensor with_experts(const at::Tensor& x, const at::Tensor& chosen) {
    at::Tensor sum = shared(x);
    for (int k = 0; k < 2; ++k) {
      const int i = chosen[k].item<int>();
      const auto of = [&](const std::vector<at::Tensor>& all) {
        return all.size() == 1 ? all[0][i] : all[i];
      };
      sum = sum + torch::linear(x, of(up)).relu().matmul(of(down));
    }
    return sum;
  }

  std::vector<at::Tensor> up, down;
  nn::Linear router = register_module("router", nn::Linear(kWidth, 32));
  nn::Linear shared = register_module("shared", nn::Linear(kWidth, kWidth));
};

}  // namespace bigtorch
