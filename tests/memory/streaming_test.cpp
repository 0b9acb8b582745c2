#include <torch/csrc/autograd/profiler_legacy.h>

#include "support/mixture.h"
#include "support/process.h"

namespace bigtorch {

TEST(Streaming, EachPassReadsTheStreamedSetOnceAndAheadOfUse) {
  SavedMlp saved(256, 32);
  const nn::Sequential model = saved.load(within(saved.size() / 2));
  constexpr int kPasses = 40;
  for (int pass = 0; pass < kPasses; ++pass) ASSERT_TRUE(saved.is_exact(model));
  const Counters counters = saved.report.counters();
  EXPECT_LE(counters.bytes_read, saved.report.streamed_bytes * (kPasses + 1));
  EXPECT_GE(counters.bytes_read,
            (saved.report.streamed_bytes - saved.report.window_bytes) * kPasses);
  EXPECT_EQ(counters.prefetch_misses, 0);
  EXPECT_GT(counters.prefetch_hits, 0);
}

TEST(Streaming, AnotherOrderOfUseIsLearned) {
  SavedMlp saved(256, 16);
  const nn::Sequential model =
      saved.load({.device_map = {{"", "disk"}}, .max_memory = {{"cpu", "1MB"}}});
  const auto backwards_by_two = [&](const nn::Sequential& layers) {
    at::Tensor x = saved.input;
    for (int i = 15; i > 0; i -= 2) x = layers->ptr<nn::LinearImpl>(i)->forward(x);
    return x;
  };
  for (int pass = 0; pass < 3; ++pass)
    EXPECT_TRUE(identical(backwards_by_two(model), backwards_by_two(saved.reference)));
  const Counters learned = saved.report.counters();
  backwards_by_two(model);
  EXPECT_EQ(saved.report.counters().prefetch_misses, learned.prefetch_misses);
  EXPECT_EQ(saved.report.counters().bytes_wasted, learned.bytes_wasted);
}

TEST(Streaming, APassThereAndBackIsLearned) {
  SavedMlp saved(256, 16);
  const nn::Sequential model =
      saved.load({.device_map = {{"", "disk"}}, .max_memory = {{"cpu", "1MB"}}});
  const std::vector<at::Tensor> weights = model->parameters();
  const auto there_and_back = [&] {
    for (int i = -15; i < 15; ++i) saved.input.mm(weights.at(30 - 2 * std::abs(i)));
  };
  for (int pass = 0; pass < 3; ++pass) there_and_back();
  saved.report.counters.reset();
  there_and_back();
  EXPECT_EQ(saved.report.counters().prefetch_misses, 0);
}

TEST(Streaming, OffloadingPartOfALoadedModelFreesThatPart) {
  SKIP_IF_SANITIZED();
  SavedMlp saved(512, 40);
  const nn::Sequential model = saved.load(on_cpu());
  DeviceMap map;
  for (int i = 0; i < 40; ++i) map.set(std::to_string(i), i % 2 == 0 ? "cpu" : "disk");
  const std::int64_t before = process_status("RssAnon");
  const LoadReport report = dispatch_model(model, map, {.offload_dir = saved.folder});
  EXPECT_TRUE(saved.is_exact(model));
  EXPECT_GT(before - process_status("RssAnon"),
            (report.streamed_bytes - report.window_bytes) * 3 / 4);
}

TEST(Streaming, ATableIsReadByRow) {
  Saved<nn::Embedding> saved([] { return nn::Embedding(5000, 64); });
  nn::Embedding model = saved.load(within("10kB"));
  const at::Tensor tokens = torch::tensor({{4999, 3, 4}, {3, 0, 77}});
  EXPECT_TRUE(identical(model(tokens), saved.reference(tokens)));
  EXPECT_EQ(saved.report.counters().bytes_read, 5 * 64 * 4);
  const auto picks = [&](const at::Tensor& w) {
    return torch::cat(
        {w.index({tokens[0] - 10}), w.index_select(0, tokens[1]), w[17].unsqueeze(0) * 1});
  };
  EXPECT_TRUE(identical(picks(model->weight), picks(saved.reference->weight)));
  EXPECT_ERROR(model(torch::tensor({5000})), "5000", "out of range");
}

TEST(Streaming, OnlyTheExpertsInUseAreRead) {
  for (const bool stacked : {false, true}) {
    Saved<std::shared_ptr<Mixture>> saved([=] { return std::make_shared<Mixture>(stacked); });
    const auto model = saved.load(within(saved.size() / 4));
    EXPECT_FALSE(is_offloaded(model->shared->weight) || is_offloaded(model->router->weight));
    constexpr int kTokens = 200;
    for (const at::Tensor& x : torch::randn({kTokens, Mixture::kWidth}).unbind()) {
      ASSERT_TRUE(identical(model->forward(x), saved.reference->forward(x)));
    }
    const std::int64_t per_token = saved.report.counters().bytes_read / kTokens;
    EXPECT_LE(per_token, 2 * Mixture::kExpertBytes);
    RecordProperty(stacked ? "stacked_bytes" : "separate_bytes", static_cast<int>(per_token));
  }
}

TEST(Streaming, AWeightLargerThanTheBudgetRunsInRowBlocks) {
  SavedMlp saved(512, 2);
  nn::Sequential model = saved.load(within("100kB"));
  for (const at::Tensor& x : {saved.input, saved.input[0], saved.input.unsqueeze(0)}) {
    EXPECT_TRUE(close(model->forward(x), saved.reference->forward(x)));
  }
  EXPECT_TRUE(close(saved.input.mm(model->parameters()[0]),
                    saved.input.mm(saved.reference->parameters()[0])));
  EXPECT_LE(saved.report.counters().peak_bytes.at("cpu"), 100'000);
  EXPECT_ERROR_OF(BudgetError, model->parameters()[0].sum(), "0.weight", "min_window");

  Saved<nn::Conv2d> convolution([] { return nn::Conv2d(64, 64, 3); });
  EXPECT_ERROR_OF(BudgetError, convolution.load(within("100kB")), "at least 147,");
}

TEST(Streaming, ComputeDtypeGivesFp32ArithmeticAtTheStoredSize) {
  for (const auto stored : {at::kBFloat16, at::kHalf, at::kFloat8_e4m3fn}) {
    Saved<nn::Sequential> saved([] {
      return nn::Sequential(nn::Embedding(50, 700), nn::Linear(700, 900),
                            nn::LayerNorm(nn::LayerNormOptions({900})), nn::Conv1d(3, 2, 1));
    });
    save_model(saved.reference, saved.folder, {.dtype = stored});
    const at::Tensor tokens = torch::randint(50, {4, 3});
    const at::Tensor expected = saved.load(on_cpu())->forward(tokens);
    for (LoadOptions options : {on_cpu(), on_disk()}) {
      options.compute_dtype = at::kFloat;
      EXPECT_TRUE(close(saved.load(options)->forward(tokens), expected));
      EXPECT_LT(saved.report.resident_bytes + saved.report.streamed_bytes, saved.size() * 51 / 100);
    }
  }
}

TEST(Streaming, ComputeDtypeTakesInputsOfAnyShape) {
  SavedMlp saved(1500, 1);
  save_model(saved.reference, saved.folder, {.dtype = at::kBFloat16});
  nn::Sequential plain = saved.load(on_cpu());
  nn::Sequential converting = saved.load({.compute_dtype = at::kFloat});
  for (const at::Tensor& x :
       {torch::randn({1500}), torch::randn({0, 1500}), torch::randn({1500, 9}).t(),
        torch::randn({2, 1, 2, 1, 2, 3, 1500})}) {
    EXPECT_TRUE(close(converting->forward(x), plain->forward(x))) << x.sizes();
  }
}

TEST(Streaming, WaitsShowInTheProfiler) {
  SavedMlp saved;
  const nn::Sequential model = saved.load(on_disk());
  std::ostringstream trace;
  {
    const torch::autograd::profiler::RecordProfile profile(trace);
    EXPECT_TRUE(saved.is_exact(model));
  }
  EXPECT_NE(trace.str().find("bigtorch::wait_for_weights"), std::string::npos);
}

}  // namespace bigtorch
