// The window has room for the ops that ordinary models make, and never makes one wait needlessly.

#include <future>

#include "support/faults.h"
#include "support/models.h"

namespace bigtorch {
namespace {

struct WeightNormed : nn::Module {
  at::Tensor forward(const at::Tensor& x) {
    return torch::conv1d(x, torch::_weight_norm(v, g, 0), {}, 1, 1);
  }

  at::Tensor g = register_parameter("weight_g", torch::rand({100, 1, 1}));
  at::Tensor v = register_parameter("weight_v", torch::randn({100, 100, 3}));
};

template <class Model>
void expect_runs(std::function<Model()> make, const at::Tensor& x,
                 const std::vector<LoadOptions>& loads) {
  Saved<Model> saved(std::move(make));
  for (const LoadOptions& options : loads)
    EXPECT_TRUE(identical(saved.load(options)->forward(x), saved.reference->forward(x)));
}

}  // namespace

TEST(Window, HoldsAllThatAStockOrWeightNormedLayerTakes) {
  const auto norm = [] { return nn::LayerNorm(std::vector<std::int64_t>{32, 64}); };
  expect_runs<nn::Sequential>([&] { return nn::Sequential(norm(), norm(), norm()); },
                              torch::randn({2, 32, 64}), {on_disk(), within("20kB")});
  expect_runs<nn::EmbeddingBag>(
      [] { return nn::EmbeddingBag(nn::EmbeddingBagOptions(10'000, 64).padding_idx(0)); },
      torch::randint(9, {2, 5}), {on_disk(), within("200kB")});
  const at::Tensor x = torch::ones({1, 100, 4});
  expect_runs<std::shared_ptr<WeightNormed>>([] { return std::make_shared<WeightNormed>(); }, x,
                                             {on_disk()});
  expect_runs<nn::Sequential>(
      [] { return nn::Sequential(WeightNormed(), WeightNormed(), WeightNormed()); }, x,
      {on_disk(), within("125kB"), within("300kB")});
}

TEST(Window, AnOpOnManyWeightsGetsTheRoomThatTheBudgetHasLeft) {
  SavedMlp saved;
  const auto all_weights = [](const nn::Sequential& model) {
    std::vector<at::Tensor> weights = model->parameters();
    std::erase_if(weights, [](const at::Tensor& weight) { return weight.dim() == 1; });
    return torch::cat(weights);
  };
  EXPECT_TRUE(identical(all_weights(saved.load(on_disk())), all_weights(saved.reference)));
  LoadOptions tight{.device_map = {{"", "disk"}}, .max_memory = {{"cpu", "2.2MB"}}};
  EXPECT_ERROR_OF(BudgetError, all_weights(saved.load(tight)), "0.weight",
                  "min_window to at least 2,129,920");
  tight.min_window = 2'129'920;
  EXPECT_TRUE(identical(all_weights(saved.load(tight)), all_weights(saved.reference)));
}

TEST(Window, AnOpGoesOnWhileAnotherEvictsAPrefetchThatIsStillBeingRead) {
  // The window starts with the first two on their way. The third takes the place of the first.
  const ModulePtr model = group({{"a", group({}, {{"w", torch::ones({10'000})}})},
                                 {"b", group({}, {{"w", torch::ones({2000})}})},
                                 {"c", group({}, {{"w", torch::ones({9000})}})}});
  const TempFolder folder;
  save_model(model, folder);
  std::promise<void> stuck;
  std::promise<void> release;
  const faults::Stall stall([&, first = true](std::size_t count) mutable {
    if (count != 40'000 || !std::exchange(first, false)) return;
    stuck.set_value();
    release.get_future().wait();
  });
  const LoadReport report = load_checkpoint_and_dispatch(
      model, folder,
      {.device_map = {{"", "disk"}}, .max_memory = {{"cpu", 50'000}}, .min_window = 50'000});
  const auto weights = model->parameters();
  stuck.get_future().wait();
  const auto sum_of = [&](int i) {
    return std::async(std::launch::async, [&, i] { return weights[i].sum().item<float>(); });
  };
  auto evicting = sum_of(2);
  while (report.counters().prefetch_misses == 0) std::this_thread::yield();
  auto other = sum_of(1);
  EXPECT_EQ(other.wait_for(std::chrono::seconds(20)), std::future_status::ready);
  release.set_value();
  EXPECT_EQ(evicting.get(), 9000);
  EXPECT_EQ(other.get(), 2000);
}

TEST(Window, LookedUpRowsCountAsRead) {
  Saved<nn::Embedding> saved([] { return nn::Embedding(40, 40'000); });
  nn::Embedding model = saved.load(within("1MB"));
  const at::Tensor tokens = torch::tensor({39, 3, 3});
  EXPECT_TRUE(identical(model(tokens), saved.reference(tokens)));
  EXPECT_EQ(saved.report.counters().bytes_read, 2 * 40'000 * 4);
}

TEST(Window, AThreadThatCannotStartIsOurError) {
  SavedMlp saved;
  nn::Sequential model = saved.empty();
  pthread_attr_t before;
  pthread_attr_t huge_stack;
  pthread_getattr_default_np(&before);
  pthread_attr_init(&huge_stack);
  pthread_attr_setstacksize(&huge_stack, std::size_t{1} << 60);
  pthread_setattr_default_np(&huge_stack);
  EXPECT_ERROR(load_checkpoint_and_dispatch(model, saved.folder, on_cpu()),
               "cannot start a thread");
  pthread_setattr_default_np(&before);
  load_checkpoint_and_dispatch(model, saved.folder, on_cpu());
  EXPECT_TRUE(saved.is_exact(model));
}

}  // namespace bigtorch
