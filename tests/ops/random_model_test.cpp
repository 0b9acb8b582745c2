// Placement never changes the answer, and the budget holds, for any model.

#include <random>

#include "support/models.h"

namespace bigtorch {
namespace {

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
LoadOptions random_options(const nn::Module& model, std::mt19937& random) {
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

/// The gradients of an input and of an adapter on every module that can take one.
std::vector<at::Tensor> random_gradients(RandomModel& model, bool merged) {
  torch::manual_seed(1);
  Names modules;
  for (const auto& item : model.named_modules("", /*include_self=*/false)) {
    const nn::Module& module = *item.value();
    const bool is_head = item.value() == model.children().back();
    // A row of some of the other layers is used outside any product.
    const bool suits = module.as<nn::Conv1d>() != nullptr || is_head ||
                       module.as<nn::MultiheadAttention>() != nullptr ||
                       item.key().ends_with("linear1");
    if (suits) modules.push_back(item.key());
  }
  const Adapter adapter = make_adapter(model, {.target_modules = modules, .rank = 2, .alpha = 1});
  std::vector<at::Tensor> inputs = adapter.parameters();
  for (const at::Tensor& factor : inputs) factor.detach().copy_(torch::randn(factor.sizes()) / 8);
  const at::Tensor tokens = torch::randint(40, {3, 2});
  inputs.push_back(torch::randn({3, 2, 1}).requires_grad_());
  // The plain module gets the adapter as a sum in each weight, which LibTorch differentiates.
  const auto merge = [&](const std::string& name, at::Tensor& weight) {
    const StateDict factors = adapter.tensors();
    std::string stem = "base_model.model." + name;
    if (name.ends_with(".out_proj")) stem.insert(stem.rfind('.'), ".base_layer");
    for (const auto& [key, a] : factors) {
      if (key != stem + ".lora_A.weight") continue;
      const at::Tensor b = factors.at(stem + ".lora_B.weight");
      weight = weight + b.flatten(1).mm(a.flatten(1)).view(weight.sizes()) / 2;
    }
  };
  for (const auto& item : model.named_modules("", /*include_self=*/false)) {
    if (!merged) break;
    if (auto* m = item.value()->as<nn::Linear>()) merge(item.key(), m->weight);
    if (auto* m = item.value()->as<nn::Conv1d>()) merge(item.key(), m->weight);
    if (auto* m = item.value()->as<nn::MultiheadAttention>()) merge(item.key(), m->in_proj_weight);
  }
  const auto guard = use_adapter(adapter, merged ? 0 : 1);
  return torch::autograd::grad({model.forward(tokens, inputs.back()).sin().sum()}, inputs);
}

}  // namespace

TEST(RandomModels, GiveThePlainGradientsOfInputsAndAdaptersWithinBudget) {
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    SavedRandomModel saved(
        [=] { return std::make_shared<RandomModel>(seed, seed % 4 ? 30 : 110); });
    const LoadOptions options = random_options(*saved.reference, random);
    const auto expected = random_gradients(*saved.reference, /*merged=*/true);
    const auto resident = random_gradients(*saved.load(on_cpu()), /*merged=*/false);
    const auto streamed = random_gradients(*saved.load(options), /*merged=*/false);
    ASSERT_EQ(streamed.size(), expected.size());
    for (std::size_t i = 0; i < expected.size(); ++i) {
      ASSERT_TRUE(close(resident[i], expected[i], 1e-3)) << i;
      ASSERT_TRUE(close(streamed[i], resident[i], 1e-5)) << i;
    }
    for (const auto& [device, budget] : options.max_memory)
      EXPECT_LE(saved.report.counters().peak_bytes.at(device), budget);
  }
}

TEST(RandomModels, GiveTheResidentOutputWithinBudgetInEveryGradMode) {
  for (int seed = 0; seed < 120; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    SavedRandomModel saved([=] {
      return std::make_shared<RandomModel>(
          seed, std::array{260, 110, 110, 30, 30, 30, 30, 30}.at(seed % 8));
    });
    const auto resident = saved.load(on_cpu());
    const LoadOptions options = random_options(*resident, random);
    const auto model = saved.load(options);
    for (int pass = 0; pass < 6; ++pass) {
      const torch::InferenceMode inference(pass % 3 == 2);
      const torch::AutoGradMode grad(pass % 3 == 0);
      const at::Tensor tokens = torch::randint(40, {1 + pass, 2});
      const at::Tensor output = model->forward(tokens);
      ASSERT_TRUE(identical(output, resident->forward(tokens))) << to_json(saved.report.device_map);
      ASSERT_TRUE(close(output, saved.reference->forward(tokens), 1e-4));
    }
    for (const auto& [device, budget] : options.max_memory)
      EXPECT_LE(saved.report.counters().peak_bytes.at(device), budget);
  }
}

}  // namespace bigtorch
