// A GPU that cannot be used does not fail a load that names no devices.

#include "simulator/simulator.h"
#include "support/devices.h"

namespace bigtorch {

class SimulatedBusyGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (detail::accelerator_count() == 0 || !gpu(0).is_privateuseone())
      GTEST_SKIP() << "needs --simulate";
  }

  void TearDown() override {
    simulator::settings.busy_device = -1;
    simulator::totals.device[0].add(-taken_);
  }

  /// Stands for the memory of other processes on GPU 0.
  void leave_free(std::int64_t bytes) {
    taken_ = simulator::settings.capacity - simulator::totals.device[0].now - bytes;
    simulator::totals.device[0].add(taken_);
  }

  static void expect_a_load_on_the_second_gpu() {
    SavedMlp saved;
    nn::Sequential model = saved.load({});
    EXPECT_EQ(saved.report.device_map, (DeviceMap{{"", 1}}));
    EXPECT_TRUE(saved.is_exact(model));
  }

 private:
  std::int64_t taken_ = 0;
};

TEST_F(SimulatedBusyGpu, OneInExclusiveModeIsSkipped) {
  simulator::settings.busy_device = 0;
  EXPECT_FALSE(get_max_memory().contains(0));
  expect_a_load_on_the_second_gpu();
}

TEST_F(SimulatedBusyGpu, AFullOneIsSkipped) {
  leave_free(1000);
  expect_a_load_on_the_second_gpu();
}

}  // namespace bigtorch
