#include "ranks/threads.h"

namespace bigtorch {

TEST(Disagreement, AboutACallIsAnErrorOnAllRanksAfterWhichTheyGoOn) {
  const SavedMlp saved(256, 3);
  run_on_ranks(3, [&](const Ranks& ranks) {
    nn::Sequential model = OnRank(saved, ranks, on_cpu()).model;
    const bool is_odd = ranks.rank() == 1;
    const auto expect_refusal = [&](const std::function<void()>& odd_call, const Names& parts) {
      const auto call = [&] { is_odd ? odd_call() : (void)model->forward(saved.input); };
      EXPECT_TRUE(throws<RanksError>(call, parts));
      EXPECT_TRUE(close(model->forward(saved.input), saved.output));
    };
    at::Tensor other = saved.input.clone();
    other[1][200] += 0.01;
    expect_refusal([&] { model->forward(other); }, {"'0.weight'", "rank 1 has other values"});
    other[1][200] = NAN;
    expect_refusal([&] { model->forward(other); }, {"other values"});
    expect_refusal(
        [&] {
          model->forward(saved.input.repeat({400, 1}));
        },
        {"[2, 256]", "[800, 256]"});
    expect_refusal([&] { model[1]->as<nn::Linear>()->forward(saved.input); },
                   {"rank 0 multiplies '0.weight'", "rank 1 multiplies '1.weight'"});
    expect_refusal([&] { (void)ranks.all_gather(7); }, {"rank 1 calls Ranks::all_gather"});
    expect_refusal([&] { OnRank(saved, ranks, {}); }, {"rank 1 loads a model of 6 tensors"});

    other = saved.input.clone();
    other.select(1, 0).fill_(1e9);
    other[1][200] += is_odd ? 1 : 0;
    EXPECT_ERROR_OF(RanksError, model->forward(other), "other values");

    // Another CPU may round differently.
    EXPECT_TRUE(close(model->forward(saved.input * (is_odd ? 1 + 3e-7 : 1)), saved.output));
    EXPECT_EQ(ranks.all_gather(10 * ranks.rank()), (std::vector<std::int64_t>{0, 10, 20}));
    if (is_odd) ranks.close("its user left");
    for (int again = 0; again < 2; ++again)
      EXPECT_ERROR_OF(RanksError, model->forward(saved.input), "rank 1 has ended: its user left");
  });
}

TEST(Disagreement, OrAFailureInALoadLeavesEveryModelAsItWas) {
  const SavedMlp saved(256, 3);
  StateDict tensors = state_dict(saved.reference);
  tensors.set("1.weight", tensors.at("1.weight").clone());
  tensors.at("1.weight")[77][5] += 1;
  const TempFolder other;
  other.save(tensors);
  struct Case {
    fs::path path;
    LoadOptions options;
    std::string cause;
  };
  const std::vector<Case> cases{
      {other, {}, "rank 1 has other values in its checkpoint for '1.weight'"},
      {saved.folder, {.quantize = "q8_0"}, "quantisation for '0.weight'"},
      {saved.folder, {.dtype = at::kHalf}, "dtype"},
      {other / "nothing.safetensors", {}, "nothing.safetensors"},
      {saved.folder, within(100), "needs at least"},
      {saved.folder, {.progress = [](auto done, auto) { return done == 0; }}, "ancel"}};
  run_on_ranks(2, [&](const Ranks& ranks) {
    nn::Sequential model = OnRank(saved, ranks, on_cpu()).model;
    for (Case each : cases) {
      if (ranks.rank() == 0) each = {saved.folder, {}, each.cause};
      each.options.ranks = ranks;
      EXPECT_ERROR(load_checkpoint_and_dispatch(*model, each.path, each.options), each.cause);
      EXPECT_TRUE(close(model->forward(saved.input), saved.output));
    }
    EXPECT_ERROR(load_checkpoint_in_model(*model, saved.folder, {.ranks = ranks}), "ranks");
  });
}

TEST(Disagreement, AReadErrorInAProductReachesTheOtherRank) {
  const SavedMlp saved(256, 8);
  run_on_ranks(2, [&](const Ranks& ranks) {
    const TempFolder own;
    own.copy(saved.folder);
    nn::Sequential model = saved.empty();
    load_checkpoint_and_dispatch(*model, own, {.max_memory = {{"cpu", "500kB"}}, .ranks = ranks});
    if (ranks.rank() == 1) fs::resize_file(own / "model.safetensors", 100);
    EXPECT_ERROR(model->forward(saved.input), "model.safetensors",
                 ranks.rank() == 0 ? "rank 1 failed" : "");
  });
}

TEST(Disagreement, ThreadsThatCallOneModelGetItsOutputOrAnError) {
  const SavedMlp saved(256, 4);
  const at::Tensor inputs = torch::randn({3, 2, 256});
  run_on_ranks(2, [&](const Ranks& ranks) {
    nn::Sequential model = OnRank(saved, ranks, on_cpu()).model;
    std::vector<std::jthread> threads;
    for (const at::Tensor& input : inputs.unbind()) {
      threads.emplace_back([&, input] {
        const at::Tensor expected = nn::Sequential(saved.reference)->forward(input);
        for (int pass = 0; pass < 8; ++pass) {
          (void)throws<RanksError>([&] { EXPECT_TRUE(close(model->forward(input), expected)); },
                                   {});
        }
      });
    }
    threads.clear();
  });
}

}  // namespace bigtorch
