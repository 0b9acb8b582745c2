// Models join and leave a pool, and its budgets change, while others run.

#include <random>
#include <thread>

#include "support/faults.h"
#include "support/pools.h"
#include "support/process.h"

namespace bigtorch {

using detail::kMiB;

TEST(Pool, HandsMemoryBackAndTakesItAgain) {
  SKIP_IF_SANITIZED();
  const MemoryPool pool(MaxMemory{{"cpu", 48 * kMiB}});
  RunningMlp large({.pool = pool}, 32, 512);
  EXPECT_EQ(large.run(), 0);
  clear_device_cache();
  const std::int64_t before = process_status("RssAnon");
  pool.set_max_memory({{"cpu", 12 * kMiB}});
  EXPECT_GT(before - process_status("RssAnon"), 20 * kMiB);
  EXPECT_LT(memory_growth([&] { large.run(3); }), 4 * kMiB);
  EXPECT_EQ(large.residents().find("RR"), std::string::npos);

  EXPECT_ERROR_OF(BudgetError, pool.set_max_memory({{"cpu", 1000}}), "cpu", "at least");
  EXPECT_EQ(pool.max_memory().at("cpu"), 12 * kMiB);
  pool.set_max_memory({{"cpu", 48 * kMiB}});
  large.run(2);
  EXPECT_EQ(large.run(), 0);
}

TEST(Pool, ModelsTogetherStayWithinItByRealMemory) {
  SKIP_IF_SANITIZED();
  std::array saved{SavedMlp(512, 24), SavedMlp(512, 24), SavedMlp(384, 40)};
  const MemoryPool pool(MaxMemory{{"cpu", 32 * kMiB}});
  const std::int64_t growth = memory_growth([&] {
    std::vector<nn::Sequential> models;
    models.reserve(saved.size());
    for (SavedMlp& each : saved) models.push_back(each.load({.pool = pool}));
    for (int pass = 0; pass < 24; ++pass)
      EXPECT_TRUE(saved.at(pass / 3 % 3).is_exact(models[pass / 3 % 3]));
  });
  EXPECT_GT(growth, 24 * kMiB);
  EXPECT_LT(growth, 36 * kMiB);
}

TEST(Pool, CountsWhatCannotLeaveUntilItsModelIsGone) {
  const MemoryPool pool(MaxMemory{{"cpu", 3 * kMiB}});
  SavedMlp saved;
  const LoadOptions fixed{.device_map = {{"", "cpu"}}, .pool = pool};
  nn::Sequential first = saved.load(fixed);
  nn::Sequential second = saved.empty();
  EXPECT_ERROR_OF(BudgetError, load_checkpoint_and_dispatch(second, saved.folder, fixed), "pool",
                  "3,145,728");
  EXPECT_ERROR_OF(BudgetError, load_checkpoint_in_model(second, saved.folder, fixed), "pool");
  // A model does not stand in its own way.
  load_checkpoint_and_dispatch(first, saved.folder, fixed);
  dispatch_model(first, {{"", "cpu"}}, {.pool = pool});
  EXPECT_TRUE(saved.is_exact(first));
  first = nullptr;
  load_checkpoint_in_model(second, saved.folder, fixed);
  dispatch_model(second, {{"", "cpu"}}, {.pool = pool});
  EXPECT_TRUE(saved.is_exact(second));
  EXPECT_ERROR(saved.load({.max_memory = {{"cpu", "1GB"}}, .pool = pool}), "max_memory", "pool");
}

TEST(Pool, AModelInMemoryJoinsByOffloading) {
  const MemoryPool pool(on_best_device(6 * kMiB));
  RunningMlp joining({.device_map = {{"", best_device()}}});
  joining.report = best_device().is_cpu()
                       ? disk_offload(joining.model, joining.folder, {.pool = pool})
                       : cpu_offload(joining.model, {.pool = pool});
  EXPECT_GT(joining.run(2), 0);
  EXPECT_EQ(joining.run(), 0);
  pool.set_max_memory(on_best_device(kMiB));
  EXPECT_GT(joining.run(), 0);
}

TEST(Pool, CountersAreByModelAndByModuleAndCanBeReset) {
  std::optional<MemoryPool> pool(std::in_place, MaxMemory{{"cpu", 1 * kMiB}});
  RunningMlp mlp({.device_map = {{"", "disk"}}, .pool = pool}, 12);
  std::optional<RunningMlp> other(std::in_place,
                                  LoadOptions{.device_map = {{"", "disk"}}, .pool = pool});
  other->run();
  mlp.run(2);
  const LiveCounters counters = mlp.report.counters;
  const auto uses = [](const Counters& sum) { return sum.prefetch_hits + sum.prefetch_misses; };
  EXPECT_EQ(uses(counters()), 2 * 24);
  EXPECT_EQ(uses(counters("1")), 2 * 2);
  EXPECT_EQ(uses(counters("1.bias")), 2);
  EXPECT_GE(counters("7").bytes_read, 2 * 256 * 257 * 4);
  EXPECT_NE(counters.summary().find("Of 48 uses"), std::string::npos) << counters.summary();
  EXPECT_NE(pool->summary().find(mlp.folder.path.string()), std::string::npos) << pool->summary();
  other.reset();
  EXPECT_EQ(uses(pool->counters()), 2 * 24 + 32);
  counters.reset();
  EXPECT_EQ(uses(counters()), 0);
  EXPECT_EQ(uses(pool->counters()), 32);
  pool->reset_counters();
  EXPECT_EQ(uses(pool->counters()), 0);
  pool.reset();
  mlp.run();
  EXPECT_EQ(uses(counters()), 24);
}

TEST(Pool, RefusesAChangeThatWouldWaitForItself) {
  const MemoryPool pool(MaxMemory{{"cpu", 8 * kMiB}});
  const Progress shrink = [&](std::int64_t, std::int64_t) {
    pool.set_max_memory({{"cpu", kMiB}});
    return true;
  };
  EXPECT_ERROR(SavedMlp().load({.progress = shrink, .pool = pool}), "progress callback");
}

TEST(Pool, ItsModelsRunFromTheProgressCallbackOfAnotherLoad) {
  const MemoryPool pool(on_best_device(2 * kMiB));
  RunningMlp running({.pool = pool});
  int calls = 0;
  const Progress run = [&](std::int64_t, std::int64_t) { return running.run(), ++calls > 0; };
  (void)SavedMlp(32, 2).load({.progress = run, .pool = pool});
  EXPECT_GT(calls, 0);
}

TEST(Pool, AcceptsTheLeastBudgetThatItsErrorNames) {
  const MemoryPool pool(MaxMemory{{"cpu", 40 * kMiB}});
  SavedMlp saved;
  const auto model =
      saved.load({.dtype = at::kBFloat16, .compute_dtype = at::kFloat, .pool = pool});
  std::string least;
  try {
    pool.set_max_memory({{"cpu", 1000}});
  } catch (const BudgetError& error) {
    least = std::string(error.what()).substr(std::string(error.what()).find("at least"));
  }
  std::erase_if(least, [](char letter) { return letter < '0' || letter > '9'; });
  pool.set_max_memory({{"cpu", least}});
  EXPECT_ERROR_OF(BudgetError, pool.set_max_memory({{"cpu", std::stoll(least) - 1000}}),
                  "at least");
  EXPECT_ERROR(pool.set_max_memory({{40, "1GB"}}), "40");
}

namespace {

/// Models of several kinds, which threads load into one pool, call and drop at random.
class PoolStress {
 public:
  PoolStress() {
    for (int kind = 0; kind < kKinds; ++kind) {
      LoadOptions options = options_for(kind);
      options.pool.reset();
      options.device_map = {{"", best_device()}};
      expected_.push_back(saved_.at(kind).load(options)->forward(input_));
    }
  }

  void step(std::mt19937& random) {
    const auto kind = static_cast<int>(random() % kKinds);
    const auto choice = random() % 40;
    try {
      if (choice == 0)
        return pool_.set_max_memory(
            budgets(4 * kMiB + static_cast<std::int64_t>(random()) % (8 * kMiB)));
      if (choice == 1) return (void)pool_.summary();
      if (choice == 2) return (void)exchange(kind, nullptr);
      nn::Sequential model = get(kind);
      if (model.is_empty() || choice == 3) {
        model = saved_.at(kind).empty();
        load_checkpoint_and_dispatch(model, saved_.at(kind).folder, options_for(kind));
        exchange(kind, model);
      }
      for (auto pass = random() % 4; pass > 0; --pass) {
        // A product that goes by blocks may round differently.
        const at::Tensor output = model->forward(input_);
        EXPECT_TRUE(kind < 2 ? identical(output, expected_[kind]) : close(output, expected_[kind]))
            << kind;
        ++calls;
      }
    } catch (const CheckpointError&) {
      ++failed_reads;
    }
  }

  std::atomic<int> calls = 0;
  std::atomic<int> failed_reads = 0;

 private:
  static constexpr int kKinds = 5;

  static MaxMemory budgets(std::int64_t bytes) { return {{best_device(), bytes}, {"disk", "1GB"}}; }

  static Saved<nn::Sequential> make(int layers, std::int64_t head) {
    return Saved<nn::Sequential>([=] {
      nn::Sequential model(nn::Embedding(400, 256));
      model->extend(*mlp(256, layers));
      model->push_back(nn::Linear(256, head));
      return model;
    });
  }

  [[nodiscard]] LoadOptions options_for(int kind) const {
    LoadOptions options{.pool = pool_};
    if (kind == 2) options.dtype = at::kBFloat16;
    if (kind == 2) options.compute_dtype = at::kFloat;
    if (kind == 3) options.quantize = "q8_0";
    if (kind == 3) options.offload_folder = saved_[3].folder;
    if (kind == 4) options.device_map = {{"", "disk"}, {"0", best_device()}};
    return options;
  }

  nn::Sequential get(int kind) {
    const std::lock_guard lock(mutex_);
    return models_[kind];
  }

  nn::Sequential exchange(int kind, nn::Sequential model) {
    const std::lock_guard lock(mutex_);
    return std::exchange(models_[kind], std::move(model));
  }

  const MemoryPool pool_{detail::accelerator_count() > 0
                             ? MaxMemory{{0, 6 * kMiB}, {"cpu", 4 * kMiB}}
                             : budgets(6 * kMiB)};
  std::array<Saved<nn::Sequential>, kKinds> saved_{make(20, 10), make(6, 1500), make(8, 10),
                                                   make(8, 10), make(4, 10)};
  const at::Tensor input_ = torch::tensor({399, 5, 6});
  std::vector<at::Tensor> expected_;
  std::mutex mutex_;
  std::vector<nn::Sequential> models_{kKinds, nn::Sequential(nullptr)};
};

}  // namespace

// BIGTORCH_STRESS_SECONDS makes it run for that long.
TEST(DevicePool, RandomLoadsCallsUnloadsBudgetsAndFaultsFromFourThreads) {
  const char* seconds = std::getenv("BIGTORCH_STRESS_SECONDS");
  const auto end =
      std::chrono::steady_clock::now() + std::chrono::seconds(seconds ? std::stoi(seconds) : 0);
  PoolStress stress;
  std::atomic<int> reads = 0;
  const faults::Inject faults(faults::Call::kRead,
                              [&](std::size_t&) { return ++reads % 499 == 0 ? EIO : 0; });
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int seed = 0; seed < 4; ++seed) {
    threads.emplace_back([&, seed] {
      at::set_num_threads(1);
      std::mt19937 random(seed);
      for (int step = 0; step < 60 || std::chrono::steady_clock::now() < end; ++step) {
        const auto start = std::chrono::steady_clock::now();
        stress.step(random);
        ASSERT_LT(std::chrono::steady_clock::now() - start, std::chrono::minutes(1))
            << "it starved";
      }
    });
  }
  threads.clear();
  EXPECT_GT(stress.calls, 200);
  RecordProperty("calls", stress.calls);
  RecordProperty("failed_reads", stress.failed_reads);
}

}  // namespace bigtorch
