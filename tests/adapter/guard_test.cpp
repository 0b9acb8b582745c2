// An adapter reaches every product with its weight, on its thread, or the op is refused.

#include <torch/script.h>

#include <thread>

#include "support/autocast.h"
#include "support/models.h"

namespace bigtorch {
namespace {

/// An adapter of random values on the layer "0", with a scale of 1.
Adapter random_adapter(ModuleRef model) {
  Adapter adapter = make_adapter(model, {.target_modules = {"0"}, .rank = 21, .alpha = 21});
  for (const at::Tensor& factor : adapter.parameters()) factor.detach().normal_(0, 0.1);
  return adapter;
}

at::Tensor lora_delta(const Adapter& adapter) {
  return adapter.parameters()[1].mm(adapter.parameters()[0]).cpu();
}

at::Tensor first_weight(const nn::Sequential& model) { return model->parameters()[0]; }

/// Computes its layer again in backward, as gradient checkpointing does.
struct RecomputedLayer : torch::autograd::Function<RecomputedLayer> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x,
                            const at::Tensor& w) {
    context->save_for_backward({x, w});
    return torch::linear(x, w);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const torch::AutoGradMode grad(true);
    const at::Tensor x = context->get_saved_variables()[0].detach().requires_grad_();
    torch::linear(x, context->get_saved_variables()[1]).backward(gradients[0]);
    return {x.grad(), {}};
  }
};

}  // namespace

TEST(Adapters, EverySpellingOfAProductTakesTheAdapterAndPassesItsGradient) {
  using T = const at::Tensor&;
  const std::vector<at::Tensor (*)(T, T)> spellings{
      [](T x, T w) { return torch::linear(x, w); },
      [](T x, T w) { return x.matmul(w); },
      [](T x, T w) { return w.mm(x.t()); },
      [](T x, T w) { return w.t().mv(x[0]); },
      [](T x, T w) { return torch::addmm(x[0], x, w.t(), 2, 3); },
      [](T x, T w) { return torch::linear(x, w.chunk(2)[1]); },
      [](T x, T w) { return x.narrow(1, 0, 9).matmul(w.narrow(0, 5, 1).narrow(1, 3, 9).t()); },
      [](T x, T w) {
        return x.unsqueeze(1).bmm(w.t().expand({2, 64, 64}));
      },
      [](T x, T w) {
        return torch::einsum("oi,bi->bo", {w, x});
      },
      [](T x, T w) { return torch::linalg_matmul(x, w.mT()); }};
  SavedMlp saved(64, 1);
  for (const LoadOptions& options :
       {LoadOptions{}, on_cpu(), on_disk(), LoadOptions{.quantize = "q8_0"}}) {
    const nn::Sequential model = saved.load(options);
    const at::Tensor values = first_weight(model).clone().cpu();
    const Adapter adapter = random_adapter(model);
    std::vector<at::Tensor> inputs = adapter.parameters();
    const at::Tensor x = inputs.emplace_back(saved.input.clone().requires_grad_());
    for (const auto& spelling : spellings) {
      SCOPED_TRACE(&spelling - spellings.data());
      const at::Tensor expected = spelling(x, values + 0.5 * lora_delta(adapter));
      const auto guard = use_adapter(adapter, 0.5);
      const at::Tensor output = spelling(x, first_weight(model));
      EXPECT_TRUE(close(output, expected, 1e-3));
      const auto gradients = torch::autograd::grad({output.sum()}, inputs);
      const auto wanted = torch::autograd::grad({expected.sum()}, inputs);
      for (std::size_t i = 0; i < 3; ++i) EXPECT_TRUE(close(gradients[i], wanted[i], 1e-3));
      const torch::NoGradGuard no_grad;
      EXPECT_TRUE(close(spelling(x, first_weight(model)), expected, 1e-3));
    }
  }
}

TEST(Adapters, AnOpThatCannotTakeTheAdapterIsRefusedByName) {
  SavedMlp saved(16, 2);
  for (const LoadOptions& options : {on_cpu(), on_disk()}) {
    nn::Sequential model = saved.load(options);
    const at::Tensor w = first_weight(model);
    const auto guard = use_adapter(random_adapter(model));
    EXPECT_ERROR(saved.input * w[0], "'0.weight'", "mul");
    EXPECT_ERROR(w.t().contiguous(), "'0.weight'", "clone");
    EXPECT_ERROR(w.to(at::kDouble), "'0.weight'");
    EXPECT_ERROR(w.mm(w), "'0.weight'", "mm");
    EXPECT_ERROR(saved.input.mm(w.slice(1, 0, 16, 2)), "'0.weight'", "mm");
    EXPECT_ERROR(torch::embedding(w, torch::arange(2)), "'0.weight'", "embedding");
    EXPECT_EQ(torch::zeros_like(w).type_as(w).sizes(), w.sizes());
    const TempFolder folder;
    save_model(model, folder);
    EXPECT_TRUE(identical(load_state_dict(folder), state_dict(saved.reference)));
  }
  nn::Sequential tied = mlp(4, 2);
  tied->at<nn::LinearImpl>(1).weight = first_weight(tied);
  EXPECT_ERROR(random_adapter(tied), "'0.weight'", "tied", "'1.weight'");
  EXPECT_ERROR(random_adapter(saved.empty()), "'0.weight'", "no data");
  const Adapter orphan = random_adapter(mlp(4, 1));
  EXPECT_ERROR(use_adapter(orphan), "'0.weight'", "no longer");
}

TEST(Adapters, EarlierViewsAndLaterLoadsKeepTheAdapter) {
  SavedMlp saved(16, 1);
  nn::Sequential model = saved.load(on_cpu());
  const at::Tensor earlier = first_weight(model).t();
  const Adapter adapter = random_adapter(model);
  const at::Tensor expected = saved.output + saved.input.mm(lora_delta(adapter).t());
  const auto guard = use_adapter(adapter);
  for (const LoadOptions& options : {on_disk(), LoadOptions{}, on_cpu(), on_disk()}) {
    load_checkpoint_and_dispatch(model, saved.folder, options);
    EXPECT_TRUE(close(saved.input.mm(earlier) + saved.reference->parameters()[1], expected));
    EXPECT_TRUE(close(model->forward(saved.input), expected));
  }
  EXPECT_ERROR(align_module_device(model), "'0.weight'", "adapter");
  undispatch_model(model);
  EXPECT_TRUE(close(model->forward(saved.input), expected));
  std::jthread([&] { model->to(at::kDouble); }).join();
  EXPECT_TRUE(close(model->forward(saved.input.to(at::kDouble)).to(at::kFloat), expected));
}

TEST(Adapters, ApplyInTheProgressCallbackOfAnotherLoad) {
  SavedMlp saved(32, 1);
  nn::Sequential model = saved.load(on_cpu());
  const auto guard = use_adapter(random_adapter(model));
  const at::Tensor adapted = model->forward(saved.input);
  ASSERT_FALSE(identical(adapted, saved.output));
  const Progress is_adapted = [&](std::int64_t, std::int64_t) -> bool {
    return identical(model->forward(saved.input), adapted);
  };
  EXPECT_NO_THROW((void)saved.load({.progress = is_adapted}));
}

TEST(Adapters, AnInnerGuardReplacesOnlyTheAdapterOfItsOwnModel) {
  SavedMlp saved(16, 1);
  nn::Sequential model = saved.load(on_cpu());
  const Adapter outer = random_adapter(model);
  const Adapter inner = random_adapter(model);
  const auto uses = [&](const Adapter& adapter) {
    return close(model->forward(saved.input),
                 saved.output + saved.input.mm(lora_delta(adapter).t()));
  };
  {
    const auto first = use_adapter(outer);
    {
      const auto second = use_adapter(inner);
      const auto other_model = use_adapter(random_adapter(saved.reference));
      EXPECT_TRUE(uses(inner));
      const auto off = use_adapter(outer, 0);
      EXPECT_TRUE(saved.is_exact(model));
    }
    EXPECT_TRUE(uses(outer));
  }
  EXPECT_TRUE(saved.is_exact(model));
}

TEST(Adapters, BackwardFollowsTheForwardPassWhereverItRuns) {
  SavedMlp saved(16, 1);
  for (const LoadOptions& options : {LoadOptions{}, on_cpu(), on_disk()}) {
    nn::Sequential model = saved.load(options);
    const Adapter adapter = random_adapter(model);
    const at::Tensor base = first_weight(saved.reference).sum(0).expand({2, 16});
    const at::Tensor adapted = base + lora_delta(adapter).sum(0);
    const at::Tensor x = saved.input.clone().requires_grad_();
    const auto gradient = [&](const at::Tensor& output) {
      x.mutable_grad() = at::Tensor();
      output.sum().backward({}, /*retain_graph=*/true);
      return x.grad();
    };
    const at::Tensor without = model->forward(x);
    const auto guard = use_adapter(adapter);
    const at::Tensor with = model->forward(x);
    EXPECT_TRUE(close(gradient(without), base));
    EXPECT_TRUE(close(gradient(with), adapted));
    std::jthread([&] { EXPECT_TRUE(close(gradient(with), adapted)); }).join();
    EXPECT_TRUE(close(gradient(RecomputedLayer::apply(x, first_weight(model))), adapted));
  }
}

TEST(Adapters, TrainsOnAScriptAndIsLoadedAgain) {
  SavedMlp saved(16, 1);
  torch::jit::Module layer("Layer");
  layer.register_parameter("weight", first_weight(saved.reference).clone(), false);
  layer.define("def forward(self, x):\n  return torch.linear(x, self.weight).tanh() * 2 + 1\n");
  torch::jit::Module model("Model");
  model.register_module("proj", layer);
  const Adapter adapter = [&] {
    const torch::InferenceMode inference;
    return make_adapter(model, {.target_modules = {"proj"}, .rank = 4, .use_rslora = true});
  }();
  const auto loss = [&] { return layer.forward({saved.input}).toTensor().square().mean(); };
  const auto before = loss().item<float>();
  torch::optim::Adam optimizer(adapter.parameters(), 0.01);
  const auto guard = use_adapter(adapter);
  for (int step = 0; step < 30; ++step) {
    optimizer.zero_grad();
    loss().backward();
    ASSERT_TRUE(adapter.parameters()[1].grad().defined());
    optimizer.step();
  }
  const at::Tensor after = loss();
  EXPECT_LT(after.item<float>(), before / 4);
  const TempFolder folder;
  save_adapter(adapter, folder);
  const auto loaded = use_adapter(load_adapter(model, folder));
  EXPECT_TRUE(close(loss(), after));
}

TEST(Adapters, UnderAutocastTheResultIsNarrowAndTheGradientsArrive) {
  SavedMlp saved(64, 1);
  for (const LoadOptions& options :
       {on_cpu(), on_disk(), LoadOptions{.device_map = {{"", "cpu"}}, .quantize = "q8_0"}}) {
    nn::Sequential model = saved.load(options);
    const Adapter adapter = random_adapter(model);
    std::vector<at::Tensor> inputs = adapter.parameters();
    const at::Tensor x = inputs.emplace_back(saved.input.clone().requires_grad_());
    const auto guard = use_adapter(adapter);
    const at::Tensor wide = model->forward(x);
    const at::Tensor narrow = with_autocast([&] { return model->forward(x); });
    EXPECT_EQ(narrow.scalar_type(), at::kBFloat16);
    EXPECT_TRUE(close(narrow.to(at::kFloat), wide, 0.05));
    const auto expected = torch::autograd::grad({wide.sum()}, inputs);
    const auto gradients = torch::autograd::grad({narrow.sum()}, inputs);
    for (std::size_t i = 0; i < 3; ++i) EXPECT_TRUE(close(gradients[i], expected[i], 0.05));
  }
}

TEST(Adapters, ANarrowBaseGetsTheTermInFp32ForAnyNumberOfRows) {
  SavedMlp saved(512, 1);
  const torch::NoGradGuard no_grad;
  for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
    for (const LoadOptions& options :
         {LoadOptions{.device_map = {{"", "cpu"}}, .dtype = dtype},
          LoadOptions{.device_map = {{"", "cpu"}}, .dtype = dtype, .compute_dtype = dtype}}) {
      nn::Sequential model = saved.load(options);
      const Adapter adapter = random_adapter(model);
      for (const int rows : {1, 8, 9}) {
        const at::Tensor x = torch::randn({rows, 512}, dtype);
        const at::Tensor expected =
            model->forward(x) + x.to(at::kFloat).mm(lora_delta(adapter).t());
        const auto guard = use_adapter(adapter);
        const at::Tensor result = model->forward(x);
        EXPECT_EQ(result.scalar_type(), dtype);
        // One rounding to bf16 is within 2^-8.
        EXPECT_TRUE(result.to(at::kFloat).allclose(expected, 0x1p-8, 1e-4)) << rows << " rows";
      }
    }
  }
}

TEST(Adapters, DropoutAppliesOnlyWhileGradientsAreRecorded) {
  SavedMlp saved(16, 1);
  const Adapter adapter = make_adapter(saved.reference, {.target_modules = {"0"}, .dropout = 1});
  adapter.parameters()[1].detach().fill_(1);
  const auto guard = use_adapter(adapter);
  EXPECT_TRUE(close(saved.reference->forward(saved.input), saved.output));
  const torch::NoGradGuard no_grad;
  EXPECT_TRUE(close(saved.reference->forward(saved.input),
                    saved.output + saved.input.mm(lora_delta(adapter).t())));
}

}  // namespace bigtorch
