// The budget holds by the process's own resident memory, whatever the library believes.

#include <random>
#include <thread>

#include "support/models.h"
#include "support/process.h"

namespace bigtorch {
namespace {

constexpr std::int64_t kOneMiB = 1 << 20;
/// For threads' stacks, bookkeeping and the tests' small activations.
constexpr std::int64_t kAllowance = 8 * kOneMiB;

/// About 48 MiB in bf16: matrices, or a large embedding, convolutions and a few matrices.
nn::Sequential sizeable_model(bool mixed) {
  nn::Sequential model(nn::Embedding(mixed ? 12'000 : 16, 1024));
  for (int i = 0; i < (mixed ? 8 : 24); ++i) model->push_back(nn::Linear(1024, 1024));
  if (!mixed) return model;
  model->push_back(nn::Unflatten(nn::UnflattenOptions(1, {512, 2})));
  for (int i = 0; i < 8; ++i) model->push_back(nn::Conv1d(512, 512, 1));
  return model;
}

void run_on_threads(int count, const std::function<void()>& work) {
  std::vector<std::jthread> threads(count);
  for (auto& thread : threads) thread = std::jthread(work);
}

struct Scenario {
  LoadOptions options;
  int threads = 1;
  bool copies = false;
  bool reloads = false;

  void run(nn::Sequential& model, const fs::path& folder) const {
    load_checkpoint_and_dispatch(model, folder, options);
    run_on_threads(threads, [&] {
      model->forward(torch::tensor({3}));
      if (copies) (void)model->parameters()[1].select(1, 7).contiguous();
      if (copies) (void)model->parameters()[0].slice(1, 0, 4).to(at::kDouble);
    });
    if (!reloads) return;
    load_checkpoint_and_dispatch(model, folder, options);
    model->forward(torch::tensor({3}));
  }
};

Scenario random_scenario(std::mt19937& random) {
  Scenario scenario{within((12 + random() % 40) * kOneMiB), 1 << random() % 4, random() % 2 == 0,
                    random() % 2 == 0};
  const auto dtypes = random() % 3;
  scenario.options.use_checkpoint_dtype = dtypes == 1;
  if (dtypes == 2) scenario.options.compute_dtype = at::kFloat;
  if (random() % 4 == 0) scenario.options.device_map = {{"", "disk"}};
  return scenario;
}

}  // namespace

TEST(RealMemory, StaysWithinTheBudgetOverModelsDtypesThreadsCopiesAndReloads) {
  SKIP_IF_SANITIZED();
  at::set_num_threads(1);
  std::mt19937 random(13);
  for (const bool mixed : {false, true}) {
    const auto make = [&] { return sizeable_model(mixed); };
    const TempFolder folder;
    save_model(make(), folder, {.dtype = at::kBFloat16});
    for (int round = 0; round < 12; ++round) {
      const Scenario scenario = random_scenario(random);
      // The first run pages in the code that this scenario needs.
      nn::Sequential model = init_empty_weights(make);
      scenario.run(model, folder);
      model = init_empty_weights(make);
      const std::int64_t budget = scenario.options.max_memory.at("cpu");
      EXPECT_LE(memory_growth([&] { scenario.run(model, folder); }), budget + kAllowance)
          << "mixed " << mixed << ", round " << round << ", threads " << scenario.threads;
    }
  }
}

TEST(RealMemory, SixteenThreadsShareTheScratchMemory) {
  SKIP_IF_SANITIZED();
  at::set_num_threads(1);
  SavedMlp saved(1536, 6);
  save_model(saved.reference, saved.folder, {.dtype = at::kBFloat16});
  const at::Tensor x = torch::randn({16, 1536});
  const auto growth = [&](const LoadOptions& options) {
    return memory_growth([&] {
      nn::Sequential model = saved.load(options);
      run_on_threads(16, [&] { model->forward(x); });
    });
  };
  const LoadOptions converting{.max_memory = {{"cpu", 24 * kOneMiB}}, .compute_dtype = at::kFloat};
  (void)growth(converting);
  // Each thread's activations and kernel buffers are not the library's.
  EXPECT_LE(growth(converting), 24 * kOneMiB + kAllowance + 16 * kOneMiB);
}

TEST(RealMemory, AutocastTakesOneConvertedWeightForAllThreads) {
  SKIP_IF_SANITIZED();
  at::set_num_threads(1);
  SavedMlp saved(2048, 3);
  const auto run = [&] {
    nn::Sequential model = saved.load(within(40 * kOneMiB));
    run_on_threads(8, [&] { autocast(model, at::kCPU, at::kBFloat16)->forward(saved.input[0]); });
  };
  run();
  EXPECT_LE(memory_growth(run), 48 * kOneMiB + kAllowance);
}

TEST(RealMemory, ManyCastsOfAModelCostWhatOneDoes) {
  SKIP_IF_SANITIZED();
  SavedMlp saved(256, 1);
  nn::Sequential model = saved.load(on_disk());
  for (nn::Sequential each : {model, saved.reference}) {
    for (int round = 0; round < 200; ++round) {
      for (const auto dtype : {at::kDouble, at::kBFloat16, at::kFloat}) each->to(dtype);
    }
  }
  const at::Tensor expected = saved.reference->forward(saved.input);
  EXPECT_LE(memory_growth([&] { EXPECT_TRUE(identical(model->forward(saved.input), expected)); }),
            kAllowance);
}

TEST(RealMemory, ACopyTakesNoMoreThanItsResult) {
  SKIP_IF_SANITIZED();
  const at::Tensor values = torch::ones({4096, 4096});
  const at::Tensor w = loaded_weight(values, within(4 * kOneMiB));
  (void)w[0].clone();
  EXPECT_LE(memory_growth([&] {
              EXPECT_TRUE(w.select(1, 0).contiguous().equal(values[0]));
              EXPECT_TRUE(w.slice(1, 0, 1).reshape(-1).equal(values[0]));
              EXPECT_TRUE(w.slice(0, 0, 4096, 4095).clone().equal(values.slice(0, 0, 2)));
              values.copy_(w);
            }),
            kAllowance);
  EXPECT_LE(memory_growth([&] { (void)w.clone(); }), 64 * kOneMiB + kAllowance);
}

TEST(RealMemory, NarrowRowsCostNoBookkeeping) {
  SKIP_IF_SANITIZED();
  const at::Tensor values = torch::randn({400'000, 16});
  const at::Tensor w = loaded_weight(values, within(4 * kOneMiB));
  const at::Tensor rows = torch::arange(0, 100'000, 2);
  (void)torch::embedding(w, rows.slice(0, 0, 9)).sum();
  at::Tensor result;
  // The rows that were read, and the result.
  EXPECT_LE(memory_growth([&] { result = torch::embedding(w, rows); }),
            2 * 50'000 * 64 + kAllowance);
  EXPECT_TRUE(identical(result, values.index_select(0, rows)));
  EXPECT_LE(memory_growth([&] {
              for (int row = 0; row < 40'000; ++row) (void)w[row].sum();
            }),
            kAllowance);
}

TEST(RealMemory, ASecondDispatchDoesNotHoldBothSets) {
  SKIP_IF_SANITIZED();
  SavedMlp saved(1024, 16);
  const auto half = [](int resident) {
    DeviceMap map;
    for (int i = 0; i < 16; ++i) map.set(std::to_string(i), i % 2 == resident ? "cpu" : "disk");
    return map;
  };
  const MaxMemory budget{{"cpu", 48 * kOneMiB}};
  const nn::Sequential model = saved.load({.device_map = half(0), .max_memory = budget});
  EXPECT_TRUE(saved.is_exact(model));
  EXPECT_LE(memory_growth([&] {
              dispatch_model(model, half(1), {.offload_dir = saved.folder, .max_memory = budget});
            }),
            kAllowance);
  EXPECT_TRUE(saved.is_exact(model));
}

TEST(RealMemory, PeakBytesIsWhatTheProcessTook) {
  SKIP_IF_SANITIZED();
  SavedMlp saved(1024, 16);
  save_model(saved.reference, saved.folder, {.dtype = at::kBFloat16});
  const auto run = [&] {
    nn::Sequential model = saved.load({.device_map = {{"", "disk"}}, .compute_dtype = at::kDouble});
    const auto weights = model->parameters();
    // More than the plan expects of one op.
    (void)torch::stack({weights[0], weights[2], weights[4], weights[6]});
  };
  run();
  const std::int64_t result = 32 * kOneMiB;
  const std::int64_t growth = memory_growth(run) - result;
  EXPECT_GT(growth, 32 * kOneMiB);
  EXPECT_NEAR(saved.report.counters().peak_bytes.at("cpu"), growth, 4 * kOneMiB);
}

}  // namespace bigtorch
