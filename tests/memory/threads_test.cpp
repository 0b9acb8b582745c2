#include <thread>

#include "support/pools.h"

namespace bigtorch {
namespace {

/// Calls `is_right(thread)` 10,000 times in all, from eight threads. Returns how often it was not.
template <class Call>
int wrong_results(const Call& is_right) {
  std::atomic<int> wrong = 0;
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (int thread = 0; thread < 8; ++thread) {
    threads.emplace_back([&, thread] {
      at::set_num_threads(1);
      for (int call = 0; call < 1250; ++call) wrong += is_right(thread) ? 0 : 1;
    });
  }
  threads.clear();
  return wrong;
}

/// Room for one layer of 32 x 32 and its bias, and no more.
constexpr int kOneLayer = (32 * 32 + 32) * 4;

}  // namespace

TEST(Threads, EightOnOneModelAreExactAtTheSmallestBudget) {
  SavedMlp saved(32, 4);
  const nn::Sequential model = saved.load(within(kOneLayer));
  EXPECT_EQ(saved.report.resident_bytes, 0);
  EXPECT_EQ(wrong_results([&](int /*thread*/) { return saved.is_exact(model); }), 0);
  EXPECT_LE(saved.report.counters().peak_bytes.at("cpu"), kOneLayer);
}

TEST(Threads, TwoModelsAtOnceEvenInOneOp) {
  std::array saved{SavedMlp(32, 4), SavedMlp(32, 4)};
  const std::array models{saved[0].load(within(kOneLayer)), saved[1].load(within(kOneLayer))};
  const at::Tensor sum = saved[0].reference->parameters()[0] + saved[1].reference->parameters()[0];
  const auto is_right = [&](int thread) {
    const int own = thread % 2;
    return saved.at(own).is_exact(models.at(own)) &&
           sum.equal(models.at(own)->parameters()[0] + models.at(1 - own)->parameters()[0]);
  };
  EXPECT_EQ(wrong_results(is_right), 0);
}

TEST(Threads, ThoseThatRunOneModelAtOnceShareItsReads) {
  RunningMlp shared(within(4'000'000), 40);
  constexpr int kPasses = 20;
  const std::int64_t alone = shared.run(kPasses);
  const std::int64_t together = bytes_read_by(shared.report.counters, [&] {
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (int thread = 0; thread < 4; ++thread) {
      threads.emplace_back([&] {
        at::set_num_threads(1);
        shared.run(kPasses);
      });
    }
  });
  // A busy machine may now and then hold a thread back for longer than the others wait.
  EXPECT_LE(together, 2 * alone);
  RecordProperty("percent", static_cast<int>(100 * together / alone));
}

}  // namespace bigtorch
