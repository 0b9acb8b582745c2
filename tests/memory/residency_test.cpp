// Memory goes to the weights that are used.

#include "support/faults.h"
#include "support/mixture.h"
#include "support/pools.h"

namespace bigtorch {
namespace {

constexpr std::int64_t kLayerBytes = std::int64_t{256} * 256 * 4;

/// No long run of layers is all resident or all streamed.
void expect_evenly_spread(const std::string& residents) {
  EXPECT_GE(std::ranges::count(residents, 'R'), std::ssize(residents) / 3) << residents;
  EXPECT_EQ(residents.find("RRRR"), std::string::npos) << residents;
  EXPECT_EQ(residents.find("...."), std::string::npos) << residents;
}

}  // namespace

TEST(Residency, TheBusyModelReadsNothingFromItsThirdPassOn) {
  const MemoryPool pool(on_best_device(22 * kLayerBytes));
  std::array models{RunningMlp({.pool = pool}), RunningMlp({.pool = pool})};
  EXPECT_EQ(models[0].run(), 0);
  for (const int busy : {1, 0, 1, 0}) {
    EXPECT_GT(models.at(busy).run(2), 0);
    EXPECT_EQ(models.at(busy).run(30), 0) << pool.summary();
  }
  EXPECT_LE(pool.counters().peak_bytes.at(best_device()), 22 * kLayerBytes);
}

TEST(Residency, ATableComesToStayWithItsModel) {
  const MemoryPool pool(on_best_device(22 * kLayerBytes));
  RunningMlp other({.pool = pool});
  other.run(5);
  Saved<nn::Sequential> saved(
      [] { return nn::Sequential(nn::Embedding(3000, 256), nn::Linear(256, 256)); });
  nn::Sequential model = saved.load({.pool = pool});
  const auto run = [&] {
    const at::Tensor tokens = torch::randint(3000, {5});
    EXPECT_TRUE(close(model->forward(tokens).cpu(), saved.reference->forward(tokens)));
  };
  EXPECT_GT(bytes_read_by(saved.report.counters, run), 0);
  run();
  EXPECT_EQ(bytes_read_by(saved.report.counters, run), 0);
}

TEST(Residency, ACycleKeepsOneEvenlySpreadSet) {
  const MemoryPool pool(on_best_device(20 * kLayerBytes));
  RunningMlp earlier({.pool = pool});
  earlier.run(3);
  RunningMlp pooled({.pool = pool}, 32);
  RunningMlp alone({.max_memory = on_best_device(20 * kLayerBytes)}, 32);
  const std::string planned = alone.residents();
  for (RunningMlp* each : {&pooled, &alone}) {
    each->run(3);
    const std::string settled = each->residents();
    expect_evenly_spread(settled);
    const std::int64_t streamed = std::ranges::count(settled, '.') * kLayerBytes;
    EXPECT_LE(each->run(40), 41 * streamed);
    EXPECT_EQ(each->residents(), settled);
  }
  EXPECT_EQ(alone.residents(), planned);
}

TEST(Residency, ModelsThatTakeTurnsKeepWhatTheyHave) {
  const MemoryPool pool(on_best_device(22 * kLayerBytes));
  std::array models{RunningMlp({.pool = pool}), RunningMlp({.pool = pool})};
  std::int64_t read = 0;
  for (int turn = 0; turn < 40; ++turn) read += models.at(turn % 2).run();
  EXPECT_LE(read, 21 * (32 - 16) * kLayerBytes);
}

TEST(Residency, ADraftStaysBesideALargerModelWhoseTableIsAlsoItsHead) {
  const MemoryPool pool(on_best_device(26 * kLayerBytes));
  RunningMlp draft({.pool = pool}, 6);
  Saved<nn::Sequential> saved([] {
    nn::Sequential model(nn::Embedding(700, 256));
    model->extend(*mlp(256, 40));
    return model;
  });
  nn::Sequential model = saved.load({.pool = pool});
  for (int round = 0; round < 10; ++round) {
    const std::int64_t read = draft.run(3);
    EXPECT_TRUE(round < 2 || read == 0) << round << pool.summary();
    torch::linear(model->forward(torch::tensor({round})), model->parameters()[0]);
  }
}

TEST(Residency, ADecoderTakesThePlaceOfAnEncoderThatRunsOnce) {
  RunningMlp both({.max_memory = on_best_device(22 * kLayerBytes)}, 32);
  const auto layers = [&](const nn::Sequential& model, at::Tensor x, int first) {
    for (int i = first; i < first + 16; ++i) x = model->ptr<nn::LinearImpl>(i)->forward(x);
    return x;
  };
  const auto request = [&] {
    const at::Tensor encoded = layers(both.model, both.input, 0);
    for (int token = 0; token < 10; ++token)
      EXPECT_TRUE(identical(layers(both.model, encoded, 16), both.output));
  };
  request();
  for (int i = 0; i < 5; ++i)
    EXPECT_LE(bytes_read_by(both.report.counters, request), 19 * kLayerBytes);
  EXPECT_EQ(both.residents().substr(16), std::string(16, 'R'));
  EXPECT_TRUE(is_offloaded(both.model->parameters()[62]));
  EXPECT_ERROR(both.model->parameters()[62].zero_(), "31.weight", "offloaded");
}

TEST(Residency, HotExpertsComeToStay) {
  for (const bool stacked : {false, true}) {
    Saved<std::shared_ptr<Mixture>> saved([=] { return std::make_shared<Mixture>(stacked); });
    const auto plain = saved.load({.device_map = {{"", best_device()}}});
    const auto model = saved.load({.max_memory = on_best_device(saved.size() * 6 / 10)});
    const at::Tensor x = torch::randn({Mixture::kWidth});
    for (const int first_hot : {3, 20}) {
      const auto tokens = [&] {
        for (int token = 0; token < 100; ++token) {
          const at::Tensor chosen = torch::randperm(10).narrow(0, 0, 2) + first_hot;
          ASSERT_TRUE(identical(model->with_experts(x, chosen), plain->with_experts(x, chosen)));
        }
      };
      tokens();
      EXPECT_LE(bytes_read_by(saved.report.counters, tokens), 2 * Mixture::kExpertBytes) << stacked;
    }
  }
}

TEST(Residency, AWeightLargerThanTheWindowGivesTheSameBitsWhereverItIs) {
  const MemoryPool pool(on_best_device(22 * kLayerBytes));
  Saved<nn::Sequential> saved([] {
    nn::Sequential model = mlp(256, 12);
    model->push_back(nn::Linear(256, 2000));
    return model;
  });
  const at::Tensor x = torch::randn({3, 256});
  const at::Tensor expected = saved.load({.device_map = {{"", best_device()}}})->forward(x);
  RunningMlp other({.pool = pool});
  nn::Sequential model = saved.load({.pool = pool});
  ASSERT_LT(saved.report.window_bytes, 2000 * 256 * 4);
  for (int turn = 0; turn < 3; ++turn) {
    other.run(3);
    for (int pass = 0; pass < 3; ++pass) EXPECT_TRUE(identical(model->forward(x), expected));
  }
  EXPECT_LE(pool.counters().peak_bytes.at(best_device()), 22 * kLayerBytes);
}

TEST(Residency, AWeightThatJustFitsThePoolStaysInsteadOfFillingTheWindow) {
  constexpr std::int64_t kHeadBytes = std::int64_t{8000} * 256 * 4;
  const MemoryPool pool(on_best_device(kHeadBytes + 3 * kLayerBytes));
  Saved<nn::Sequential> saved([] {
    nn::Sequential model = mlp(256, 40);
    model->push_back(nn::Linear(256, 8000));
    return model;
  });
  nn::Sequential model = saved.load({.pool = pool});
  const auto pass = [&] { model->forward(torch::ones({256})); };
  for (int i = 0; i < 3; ++i) pass();
  EXPECT_LT(bytes_read_by(saved.report.counters, pass), 44 * kLayerBytes);
}

TEST(Residency, AMapIsObeyedAndAModelThatFitsAloneIsOrdinary) {
  const MemoryPool pool(MaxMemory{{"cpu", 100 * kLayerBytes}});
  RunningMlp mapped({.device_map = {{"", "disk"}, {"0", "cpu"}}, .pool = pool}, 40);
  mapped.run(3);
  EXPECT_GE(mapped.run(), 20 * kLayerBytes);
  EXPECT_FALSE(is_offloaded(mapped.model->parameters()[0]));
  const RunningMlp alone({.max_memory = on_best_device(17 * kLayerBytes)});
  EXPECT_TRUE(std::ranges::none_of(alone.model->parameters(), is_offloaded));
}

TEST(DeviceResidency, WhatLeavesTheAcceleratorWaitsInRam) {
  REQUIRE_ACCELERATORS(1);
  const MemoryPool pool(MaxMemory{{0, 22 * kLayerBytes}, {"cpu", 60 * kLayerBytes}});
  std::array models{RunningMlp({.pool = pool}), RunningMlp({.pool = pool})};
  for (const int busy : {1, 0, 1}) models.at(busy).run(3);
  const faults::Inject no_disk(faults::Call::kRead, [](std::size_t&) { return EIO; });
  for (const int busy : {0, 1}) {
    EXPECT_GT(models.at(busy).run(2), 0);
    EXPECT_EQ(models.at(busy).run(), 0);
  }
}

TEST(DeviceResidency, APoolSpansSeveralAccelerators) {
  REQUIRE_ACCELERATORS(2);
  const MemoryPool pool(MaxMemory{{0, 13 * kLayerBytes}, {1, 13 * kLayerBytes}});
  std::array saved{SavedMlp(256, 16), SavedMlp(256, 16)};
  std::array models{saved[0].load({.pool = pool}), saved[1].load({.pool = pool})};
  for (const int busy : {1, 0, 1}) {
    const auto run = [&] {
      EXPECT_TRUE(
          close(models.at(busy)->forward(saved.at(busy).input).cpu(), saved.at(busy).output));
    };
    run();
    run();
    EXPECT_EQ(bytes_read_by(saved.at(busy).report.counters, run), 0);
  }
  for (const int index : {0, 1}) EXPECT_LE(pool.counters().peak_bytes.at(index), 13 * kLayerBytes);
}

}  // namespace bigtorch
