// Gradients pass through a weight that has no memory of its own, and autograd does not keep it.

#include "support/autocast.h"
#include "support/models.h"

namespace bigtorch {
namespace {

using GradientCase = at::Tensor (*)(const at::Tensor& x, const at::Tensor& w);

/// The first gradient and the second, with the same random numbers each time.
std::vector<at::Tensor> two_gradients(GradientCase op, const at::Tensor& input, const at::Tensor& w,
                                      bool autocast) {
  torch::manual_seed(2);
  const at::Tensor x = input.clone().requires_grad_();
  const at::Tensor output = autocast ? with_autocast([&] { return op(x, w); }) : op(x, w);
  const at::Tensor first = torch::autograd::grad({output.to(at::kFloat).sin().sum()}, {x}, {}, true,
                                                 /*create_graph=*/true)[0];
  return {first, torch::autograd::grad({first.square().sum()}, {x})[0]};
}

}  // namespace

TEST(Gradients, OfTheFirstAndSecondOrderAreThoseOfAPlainWeight) {
  using T = const at::Tensor&;
  const std::vector<GradientCase> cases{
      [](T x, T w) {
        return torch::linear(x.expand({2, 3, 64}), w, w[1]).relu_();
      },
      [](T x, T w) { return x[0].matmul(w); },
      [](T x, T w) { return w.mm(x.t()); },
      [](T x, T w) { return torch::addmv(x[1], w.t(), x[0], 2, 0.5); },
      [](T x, T w) { return torch::addmm(x[0], x.detach(), w, 3, 1); },
      [](T x, T w) { return x * w[5] * w[7]; },
      [](T x, T w) { return x.clone().mul_(w[5]).add_(w[6]); },
      [](T x, T w) { return torch::layer_norm(x, {64}, w[2], w[3]); },
      [](T x, T w) {
        return torch::conv1d(x.view({1, 8, 24}), w[9].view({2, 8, 4}));
      },
      [](T x, T w) { return torch::dropout(x, 0.5, true).div(w[4].abs() + 1); }};
  const at::Tensor values = (torch::randn({64, 64}) / 8).to(at::kBFloat16);
  const at::Tensor x = torch::randn({3, 64});
  for (const at::Tensor& w :
       {loaded_weight(values.to(at::kFloat)), loaded_weight(values.to(at::kFloat), within(4000)),
        loaded_weight(values, {.device_map = {{"", "cpu"}}, .compute_dtype = at::kFloat}),
        loaded_weight(values.to(at::kFloat), {.device_map = {{"", "cpu"}}, .quantize = "q8_0"})}) {
    for (const GradientCase& op : cases) {
      SCOPED_TRACE(&op - cases.data());
      const auto expected = two_gradients(op, x, w.clone(), /*autocast=*/false);
      const auto gradients = two_gradients(op, x, w, /*autocast=*/false);
      for (const int order : {0, 1}) EXPECT_TRUE(close(gradients[order], expected[order], 2e-3));
    }
    EXPECT_TRUE(close(two_gradients(cases[1], x, w, /*autocast=*/true)[0],
                      two_gradients(cases[1], x, w.clone(), /*autocast=*/true)[0], 5e-2));
  }
}

TEST(Gradients, BackwardReadsTheWeightsAgainWithinTheBudget) {
  SavedMlp saved;
  const std::int64_t budget = saved.size() / 3;
  nn::Sequential model = saved.load(within(budget));
  const at::Tensor x = saved.input.clone().requires_grad_();
  const at::Tensor expected = torch::autograd::grad({saved.reference->forward(x).sum()}, {x})[0];
  const at::Tensor loss = model->forward(x).sum();
  const std::int64_t forward_bytes = saved.report.counters().bytes_read;
  for (const bool retain : {true, false})
    EXPECT_TRUE(identical(torch::autograd::grad({loss}, {x}, {}, retain)[0], expected));
  EXPECT_GT(saved.report.counters().bytes_read, forward_bytes + saved.size() / 2);
  EXPECT_LE(saved.report.counters().peak_bytes.at(Placement::cpu()), budget);
}

TEST(Gradients, AreThoseOfTheWeightsThatTheForwardPassUsed) {
  SavedMlp saved(64, 2);
  const SavedMlp other(64, 2);
  const at::Tensor x = saved.input.clone().requires_grad_();
  for (const LoadOptions& options :
       {on_disk(), LoadOptions{.device_map = {{"", "cpu"}}, .quantize = "q8_0"}}) {
    nn::Sequential model = saved.load(options);
    const at::Tensor loss = model->forward(x).sum();
    const at::Tensor before = torch::autograd::grad({loss}, {x}, {}, /*retain_graph=*/true)[0];
    load_checkpoint_and_dispatch(model, other.folder, on_cpu());
    EXPECT_TRUE(identical(torch::autograd::grad({loss}, {x})[0], before));
  }
}

}  // namespace bigtorch
