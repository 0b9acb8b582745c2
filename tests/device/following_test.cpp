// What the library does behind the caller's back on an accelerator changes no result.

#include <c10/core/StreamGuard.h>

#include "simulator/simulator.h"
#include "support/devices.h"

namespace bigtorch {

TEST(Device, AnInputIsSentAgainHoweverItChanged) {
  REQUIRE_ACCELERATORS(2);
  nn::Linear model(4, 4);
  const at::Tensor weight = model->weight.detach().clone();
  const at::Tensor bias = model->bias.detach().clone();
  dispatch_model(model, DeviceMap{{"", 1}});
  const at::Tensor x = torch::ones({1, 4}).to(gpu(0));
  for (int round = 0; round < 2; ++round) {
    EXPECT_TRUE(close(model(x), torch::linear(x.cpu(), weight, bias)));
    x.data().mul_(2);
  }
}

TEST(Device, StatisticsAreUpdatedWhereTheyAre) {
  REQUIRE_ACCELERATORS(1);
  nn::Linear model(4, 4);
  dispatch_model(model, DeviceMap{{"", 0}});
  const at::Tensor x = model(torch::randn({8, 4}));
  const at::Tensor mean = torch::zeros({4});
  torch::batch_norm(x, {}, {}, mean, torch::ones({4}), /*training=*/true, 1, 1e-5, false);
  EXPECT_TRUE(close(mean, x.cpu().mean(0)));
}

TEST(Device, AGradientPassesThroughACastOfAResidentWeight) {
  REQUIRE_ACCELERATORS(1);
  const nn::Linear model(4, 4);
  dispatch_model(model, DeviceMap{{"", 0}});
  model->weight.set_requires_grad(true);
  EXPECT_TRUE(model->weight.to(at::kDouble).requires_grad());
}

TEST(Device, AResidentLstmHasTheOneBufferThatCudnnWants) {
  if (!torch::cuda::cudnn_is_available()) GTEST_SKIP() << "needs cuDNN";
  Saved<nn::LSTM> saved([] { return nn::LSTM(nn::LSTMOptions(8, 8).num_layers(2)); });
  nn::LSTM model = saved.load({.device_map = {{"", 0}}});
  for (const at::Tensor& weight : model->parameters())
    EXPECT_TRUE(weight.is_alias_of(model->parameters()[0]));
  const at::Tensor x = torch::randn({3, 2, 8});
  EXPECT_TRUE(close(std::get<0>(model(x)), std::get<0>(saved.reference(x)), 1e-3));
}

TEST(Simulated, APlanForTheSecondDeviceLeavesTheFirstAlone) {
  SavedMlp saved;
  simulator::totals.has_context[0] = false;
  EXPECT_TRUE(
      close(saved.load({.max_memory = {{1, "1.2MB"}, {"cpu", "0.7MB"}}})->forward(saved.input),
            saved.output, 1e-4));
  EXPECT_FALSE(simulator::totals.has_context[0]);
}

TEST(Simulated, TheCpuCanMultiplyAFewRowsByTheWeightsInRam) {
  SavedMlp saved;
  const DeviceMap in_ram{{"", "cpu"}, {"7", 0}};
  for (LoadOptions options :
       {LoadOptions{.device_map = in_ram},
        LoadOptions{.max_memory = {{0, "1.2MB"}, {"cpu", "8MB"}}},
        LoadOptions{.device_map = in_ram, .dtype = at::kBFloat16},
        {.device_map = in_ram, .dtype = at::kHalf, .compute_dtype = at::kFloat},
        LoadOptions{.device_map = in_ram, .quantize = "q8_0"}}) {
    options.multiply_on_cpu = true;
    // A small window, since one that holds everything would never be filled again.
    if (options.max_memory.empty()) options.max_memory = {{0, "700kB"}, {"cpu", "8MB"}};
    nn::Sequential model = saved.load(options);
    const auto bytes_sent = [&](std::int64_t copies) {
      const std::int64_t before = saved.report.counters().bytes_read;
      const at::Tensor x = saved.input.repeat({copies, 1}).to(model->parameters()[0].dtype());
      EXPECT_TRUE(close(model->forward(x).to(at::kFloat), saved.output.repeat({copies, 1}), 2e-3));
      return saved.report.counters().bytes_read - before;
    };
    for (int i = 0; i < 3; ++i) bytes_sent(1);
    EXPECT_LT(bytes_sent(4), 20'000);
    EXPECT_GT(bytes_sent(5), 60'000);
  }
}

TEST(Simulated, RecordStreamKeepsAWeightForAnotherStream) {
  SavedMlp saved;
  nn::Sequential model = saved.load({.device_map = {{"", 0}}});
  const auto slow = simulator::setting(simulator::settings.kernel_microseconds, 100'000);
  const c10::Stream other = detail::side_stream(gpu(0));
  at::Tensor sum;
  {
    const c10::StreamGuard guard(other);
    sum = model->parameters()[0].sum();
    model->parameters()[0].record_stream(other);
  }
  model = nullptr;
  other.synchronize();
  EXPECT_TRUE(close(sum, saved.reference->parameters()[0].sum()));
}

TEST(Simulated, AGraphCannotCaptureAStreamedWeight) {
  SavedMlp saved(16, 2);
  nn::Sequential resident = saved.load({.device_map = {{"", 0}}});
  nn::Sequential streamed = saved.load({.device_map = {{"", 0}, {"1", "cpu"}}});
  const auto capturing = simulator::setting(simulator::settings.capturing, true);
  EXPECT_NO_THROW(resident->forward(saved.input));
  EXPECT_ERROR(streamed->forward(saved.input), "'1.bias'", "CUDA graph");
}

}  // namespace bigtorch
