#pragma once

#include <random>

#include "support/models.h"

namespace bigtorch {

/// A chain of random steps, each from [positions, batch, width] to the same.
class RandomModel : public nn::Module {
 public:
  RandomModel(int seed, std::int64_t width) : width_(width) {
    std::mt19937 random(seed);
    embedding_ = register_module("embedding", nn::Embedding(40, width));
    for (auto i = 3 + random() % 5; i > 0; --i)
      steps_.push_back(make_step(random() % 11, random()));
    std::shuffle(steps_.begin(), steps_.end(), random);
    head_ = add(nn::Linear(width, 40));
    if (random() % 2 == 0) head_->weight = embedding_->weight;
  }

  /// `shift` is added to the embeddings, as an input that can have a gradient.
  at::Tensor forward(const at::Tensor& tokens, const at::Tensor& shift = {}) {
    at::Tensor x = shift.defined() ? embedding_(tokens) + shift : embedding_(tokens);
    for (const auto& step : steps_) x = step(x).tanh();
    return head_(x);
  }

 private:
  using Step = std::function<at::Tensor(const at::Tensor&)>;

  template <class Holder>
  Holder add(Holder module) {
    register_module("m" + std::to_string(children().size()), module);
    return module;
  }

  template <class Holder>
  static Step over_channels(Holder module) {
    return [=](const at::Tensor& x) mutable {
      return module(x.permute({1, 2, 0})).permute({2, 0, 1});
    };
  }

  Step make_step(std::size_t kind, std::size_t choice) {
    if (kind == 0)
      return over_channels(add(nn::Conv1d(nn::Conv1dOptions(width_, width_, 3).padding(1))));
    if (kind == 1) {
      const auto norm = add(nn::BatchNorm1d(width_));
      norm->running_mean.normal_();
      return over_channels(norm);
    }
    if (kind == 2)
      return [m = add(nn::LayerNorm(nn::LayerNormOptions({width_})))](const at::Tensor& x) mutable {
        return m(x);
      };
    if (kind == 3)
      return [m = add(nn::MultiheadAttention(width_, 2))](const at::Tensor& x) mutable {
        return std::get<0>(m(x, x, x));
      };
    if (kind == 4) {
      return [m = add(nn::LSTM(nn::LSTMOptions(width_, width_).num_layers(2)))](
                 const at::Tensor& x) mutable { return std::get<0>(m(x)); };
    }
    if (kind == 5) {
      const auto layer = nn::TransformerEncoderLayerOptions(width_, 2).dim_feedforward(width_);
      return [m = add(nn::TransformerEncoder(nn::TransformerEncoderOptions(layer, 2)))](
                 const at::Tensor& x) mutable { return m(x); };
    }
    if (kind == 6 && !steps_.empty()) return steps_[choice % steps_.size()];
    nn::Linear a = add(nn::Linear(width_, width_));
    nn::Linear b = kind == 7 ? add(a) : add(nn::Linear(width_, width_));
    if (kind == 8)
      return [=](const at::Tensor& x) {
        return x.matmul(a->weight) * b->weight[1] +
               a->weight.t().reshape(-1).slice(0, 0, x.size(2));
      };
    if (kind == 9)
      return
          [=](const at::Tensor& x) mutable { return x.sum().item<float>() > 0 ? a(x) : b(b(x)); };
    return [=](const at::Tensor& x) mutable { return x + b(a(x).relu()); };
  }

  std::int64_t width_;
  nn::Embedding embedding_{nullptr};
  nn::Linear head_{nullptr};
  std::vector<Step> steps_;
};

/// Random places for each tensor, or a random budget in which the largest op runs whole.
inline LoadOptions random_options(const nn::Module& model, std::mt19937& random) {
  LoadOptions options{.offload_buffers = random() % 2 == 0};
  if (random() % 2 == 0) {
    const MaximumSizes sizes = calculate_maximum_sizes(model);
    options.device_map = random() % 3 == 0 ? "sequential" : "auto";
    options.max_memory = {
        {"cpu", sizes.largest_layer.size * 5 / 4 + 20'000 + random() % sizes.total_size}};
    return options;
  }
  DeviceMap map;
  for (const auto& [name, tensor] : state_dict(model))
    map.set(name, random() % 3 == 0 ? "cpu" : "disk");
  options.device_map = map;
  return options;
}

using SavedRandomModel = Saved<std::shared_ptr<RandomModel>>;

}  // namespace bigtorch
