// A write or a gradient takes effect, or is refused.

#include "support/models.h"

namespace bigtorch {

TEST(Refusals, EitherStatisticOfANormThatTrains) {
  const at::Tensor x = torch::randn({8, 4, 3});
  for (const bool mean_streams : {true, false}) {
    const at::Tensor mean = mean_streams ? loaded_weight(torch::zeros({4})) : torch::zeros({4});
    const at::Tensor var = mean_streams ? torch::ones({4}) : loaded_weight(torch::ones({4}));
    EXPECT_ERROR(torch::batch_norm(x, {}, {}, mean, var, true, .1, 1e-5, false), "'w'", "lost");
    EXPECT_ERROR(torch::native_batch_norm(x, {}, {}, mean, var, true, .1, 1e-5), "'w'", "lost");
    EXPECT_ERROR(torch::instance_norm(x, {}, {}, mean, var, true, .1, 1e-5, false), "'w'", "lost");
    EXPECT_ERROR(torch::batch_norm_update_stats(x, mean, var, .1), "'w'", "lost");
    EXPECT_TRUE(close(torch::batch_norm(x, {}, {}, mean, var, false, .1, 0, false), x));
  }
}

TEST(Refusals, AnUnfrozenOffloadedWeight) {
  SavedMlp saved(16, 3);
  nn::Sequential model = saved.load({.device_map = {{"", "cpu"}, {"0", "disk"}}});
  for (const auto& parameter : model->parameters()) parameter.set_requires_grad(true);
  EXPECT_ERROR(model->forward(saved.input), "'0.bias'", "gradient", "undispatch_model");
  {
    const auto real = align_module_device(model);
    EXPECT_ERROR(model->forward(saved.input), "'0.bias'", "gradient");
  }
  undispatch_model(model);
  model->forward(saved.input).sum().backward();
  EXPECT_TRUE(model->parameters()[0].grad().defined());
}

}  // namespace bigtorch
