#include <gtest/gtest.h>
#include <torch/torch.h>

#include "simulator/simulator.h"

namespace {

class SeedEachTest : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& /*test*/) override { torch::manual_seed(0); }
};

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  // These run the binary afresh, which the death tests need since the library starts threads.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  if (std::count(argv, argv + argc, std::string("--simulate")) > 0) simulator::install();
  testing::UnitTest::GetInstance()->listeners().Append(new SeedEachTest);
  return RUN_ALL_TESTS();
}
