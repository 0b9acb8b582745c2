// Placement never changes the answer, and the budget holds, for any model.

#include "support/random_model.h"

namespace bigtorch {
namespace {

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
