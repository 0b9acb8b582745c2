#include <gtest/gtest.h>
#include <torch/torch.h>

#include "simulator/streams.h"

namespace {

class SeedEachTest : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& /*test*/) override { torch::manual_seed(0); }
};

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  // These run the binary afresh, which the death tests need since the library starts threads.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const bool simulate = std::count(argv, argv + argc, std::string("--simulate")) > 0;
  if (simulate) simulator::install();
  testing::UnitTest::GetInstance()->listeners().Append(new SeedEachTest);
  const int status = RUN_ALL_TESTS();
  // A late kernel must not meet LibTorch's destroyed statics.
  if (simulate) simulator::drain_all();
  return status;
}
