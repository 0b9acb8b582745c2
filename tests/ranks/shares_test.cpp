// Threads stand in for the ranks here. mpi_test.cpp has real ones.

#include <bigtorch/ranks/c10d.h>

#include "exported/programs.h"
#include "ranks/random_models.h"
#include "support/devices.h"
#include "support/mixture.h"

namespace bigtorch {
namespace {

class ThreadBackend : public c10d::Backend {
 public:
  ThreadBackend(int rank, int size, ThreadGather& gather) : Backend(rank, size), gather_(gather) {}

  c10::intrusive_ptr<c10d::Work> _allgather_base(at::Tensor& all, at::Tensor& own,
                                                 const c10d::AllgatherOptions&) override {
    EXPECT_EQ(own.device(), best_device());
    return c10::make_intrusive<LateCopy>(all, gather_(getRank(), own));
  }

 private:
  /// The result is there only once the caller has waited.
  struct LateCopy : c10d::Work {
    LateCopy(at::Tensor to, at::Tensor from) : to(std::move(to)), from(std::move(from)) {}
    bool wait(std::chrono::milliseconds /*timeout*/) override { return to.copy_(from).defined(); }
    at::Tensor to;
    at::Tensor from;
  };

  ThreadGather& gather_;
};

}  // namespace

TEST(Shares, RandomModelsGiveTheOutputsOfOneProcess) {
  for (int seed = 0; seed < 36; ++seed) {
    const SavedRandomModel saved = saved_random_model(seed);
    run_on_ranks(2 + seed % 3,
                 [&](const Ranks& ranks) { expect_outputs_of_one_process(saved, seed, ranks); });
  }
}

TEST(Shares, FollowTheBudgetsAndNeedNoReadsIfTheyFitTogether) {
  const SavedMlp saved(512, 8);
  run_on_ranks(2, [&](const Ranks& ranks) {
    const double share = ranks.rank() == 0 ? 0.75 : 0.25;
    const auto budget = static_cast<std::int64_t>(1.2 * share * static_cast<double>(saved.size()));
    OnRank own(saved, ranks, within(budget));
    for (int pass = 0; pass < 3; ++pass)
      EXPECT_TRUE(close(own.model->forward(saved.input), saved.output));
    EXPECT_NEAR(own.report.resident_bytes, share * saved.size(), 0.01 * saved.size());
    EXPECT_EQ(own.report.counters().bytes_read, 0);
    EXPECT_LE(own.report.counters().peak_bytes.at("cpu"), budget);
  });
}

TEST(Shares, AreAllThatARankStreamsAndTakeOneMessageEach) {
  const SavedMlp saved(512, 8);
  const auto messages = [&](int passes) {
    return run_on_ranks(2, [&](const Ranks& ranks) {
      OnRank own(saved, ranks, on_disk());
      for (int pass = 0; pass < passes; ++pass)
        EXPECT_TRUE(close(own.model->forward(saved.input), saved.output));
      // Up to a pass may have been read ahead.
      EXPECT_GE(own.report.counters().bytes_read, passes * saved.size() / 2);
      EXPECT_LE(own.report.counters().bytes_read, (passes + 1) * saved.size() / 2);
      EXPECT_EQ(own.report.counters().bytes_wasted, 0);
    });
  };
  EXPECT_EQ(messages(5) - messages(2), 3 * 8);
}

TEST(Shares, WorkWithEachWayToKeepAWeight) {
  const SavedMlp saved(256, 3);
  const TempFolder spill;
  const std::vector<LoadOptions> cases{
      {},
      {.device_map = "sequential"},
      {.device_map = {{"", "cpu"}}, .mmap = true},
      {.dtype = at::kBFloat16},
      {.dtype = at::kHalf, .compute_dtype = at::kFloat},
      {.quantize = "q4_k"},
      {.device_map = {{"", "disk"}}, .offload_folder = spill, .quantize = "q8_0"},
      {.pool = MemoryPool({{"cpu", "2MB"}})},
      {.quantize = "q8_0", .pool = MemoryPool({{"cpu", "4MB"}})}};
  for (const LoadOptions& options : cases) {
    const at::Tensor input =
        saved.input.to(options.compute_dtype.value_or(options.dtype.value_or(at::kFloat)));
    nn::Sequential alone = saved.empty();
    load_checkpoint_and_dispatch(*alone, saved.folder, options);
    const at::Tensor expected = alone->forward(input);
    run_on_ranks(3, [&](const Ranks& ranks) {
      LoadOptions own_options = options;
      if (options.pool) own_options.pool.emplace(options.pool->max_memory());
      OnRank own(saved, ranks, own_options);
      EXPECT_TRUE(close(own.model->forward(input), expected, input.itemsize() == 2 ? 2e-2 : 1e-4))
          << &options - cases.data();
      EXPECT_LT(own.report.resident_bytes, saved.size() / 2);
    });
  }
}

TEST(Shares, ServeEveryViewAndOnlyProductsCallTheOtherRanks) {
  const at::Tensor w = torch::randn({70, 40});
  const at::Tensor x = torch::randn({2, 3, 70});
  const TempFolder folder;
  folder.save({{"w", w}});
  using Use = std::function<at::Tensor(const at::Tensor&)>;
  const std::vector<Use> products{
      [&](auto& m) { return x.matmul(m); },
      [&](auto& m) {
        return torch::linear(x.slice(2, 30), m.slice(0, 5, 33), x[0][0].slice(0, 42));
      },
      [&](auto& m) { return m.slice(0, 1, 70, 3).slice(1, 3, 9).matmul(x.slice(2, 64).mT()); },
      [&](auto& m) {
        return m.view({40, 70}).mv(x[0][0]);
      },
      [&](auto& m) { return m.slice(0, 69).mm(m.t()); },
      [&](auto& m) { return torch::addmm(w[0], x[0], m, 2, 3); },
      [&](auto& m) { return x.slice(0, 2).matmul(m); }};
  const std::vector<Use> others{[](auto& m) { return m.clone(); },
                                [](auto& m) { return m.t() * 2; },
                                [](auto& m) {
                                  return torch::embedding(m, torch::tensor({69, 0, 35}));
                                }};
  run_on_ranks(3, [&](const Ranks& ranks) {
    const ModulePtr model = init_empty_weights([&] {
      return group({}, {{"w", torch::empty(w.sizes())}});
    });
    load_checkpoint_and_dispatch(model, folder, {.ranks = ranks});
    const at::Tensor shared = model->parameters()[0];
    if (ranks.rank() == 1) {
      for (const Use& use : others) EXPECT_TRUE(identical(use(shared), use(w)));
      const TempFolder copy;
      save_model(model, copy);
      EXPECT_TRUE(identical(load_state_dict(copy).at("w"), w));
    }
    for (const Use& use : products) EXPECT_TRUE(close(use(shared), use(w), 1e-4));
    undispatch_model(model);
    if (ranks.rank() == 2) {
      EXPECT_TRUE(identical(x.matmul(model->parameters()[0]), x.matmul(w)));
    }
  });
}

TEST(Shares, DivideEachExpertOfAStack) {
  const Saved<std::shared_ptr<Mixture>> saved([] { return std::make_shared<Mixture>(true); });
  const at::Tensor inputs = torch::randn({4, Mixture::kWidth});
  run_on_ranks(2, [&](const Ranks& ranks) {
    const OnRank own(saved, ranks,
                     ranks.rank() == 0
                         ? within(saved.size() * 6 / 10)
                         : LoadOptions{.device_map = {{"", "disk"}},
                                       .max_memory = {{"cpu", saved.size() * 6 / 10}}});
    for (const at::Tensor& x : inputs.unbind())
      EXPECT_TRUE(close(own.model->forward(x), saved.reference->forward(x), 1e-4));
    const std::int64_t read = own.report.counters("experts").bytes_read;
    EXPECT_LE(read, ranks.rank() * 4 * Mixture::kExpertBytes);
    EXPECT_GE(read, ranks.rank() * Mixture::kExpertBytes);
  });
}

TEST(Shares, WorkForExportedPrograms) {
  for (const char* name : {"language", "language_decomposed", "layouts", "experts_grouped"}) {
    const std::string recorded = std::string(name) == "language_decomposed" ? "language" : name;
    const std::vector<RecordedCall> calls = recorded_calls(recorded);
    run_on_ranks(2, [&](const Ranks& ranks) {
      const ExportedModule model =
          loaded_program(name, {.device_map = {{"", "cpu"}}, .ranks = ranks});
      for (const RecordedCall& call : calls) expect_as_recorded(model, call, 1e-4);
      if (recorded == "language") {
        EXPECT_TRUE(std::ranges::any_of(model.parameters(), is_offloaded));
      }
    });
  }
}

TEST(Shares, PassGradientsAndTakeAdapters) {
  SavedMlp saved(256, 3);
  const TempFolder folder;
  const Adapter made = make_adapter(saved.reference, {.target_modules = {"0", "2"}});
  for (const at::Tensor& factor : made.parameters()) factor.detach().normal_(0, 0.1);
  save_adapter(made, folder);
  const auto train = [&](nn::Sequential model) {
    const Adapter adapter = load_adapter(model, folder, {.trainable = true});
    const auto guard = use_adapter(adapter);
    const at::Tensor output = model->forward(saved.input);
    output.square().sum().backward();
    return std::pair(output.detach(), adapter.parameters()[0].grad());
  };
  const auto expected = train(saved.reference);
  run_on_ranks(2, [&](const Ranks& ranks) {
    const auto [output, gradient] = train(OnRank(saved, ranks, within(saved.size())).model);
    EXPECT_TRUE(close(output, expected.first, 1e-4));
    EXPECT_TRUE(close(gradient, expected.second, 1e-4));
  });
}

TEST(Shares, GoOverAC10dBackendBetweenRanksOnUnlikeDevices) {
  const SavedMlp saved;
  ThreadGather gather(3);
  std::vector<Ranks> all;
  all.reserve(3);
  for (int rank = 0; rank < 3; ++rank)
    all.push_back(c10d_ranks(c10::make_intrusive<ThreadBackend>(rank, 3, gather), best_device()));
  run_on_ranks(all, [&](const Ranks& ranks) {
    LoadOptions options = within(saved.size() / (1 + ranks.rank()));
    if (ranks.rank() > 0)
      options.max_memory.set(best_device(), saved.size() / (2 * ranks.rank() * ranks.rank()));
    OnRank own(saved, ranks, options);
    for (int pass = 0; pass < 3; ++pass)
      EXPECT_TRUE(close(own.model->forward(saved.input), saved.output, 1e-4));
  });
}

}  // namespace bigtorch
