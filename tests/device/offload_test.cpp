// Each Device test runs on the simulator, and on CUDA where there is a GPU. Simulated tests also
// set or read what only the simulator has.

#include <c10/core/StreamGuard.h>

#include <thread>

#include "simulator/simulator.h"
#include "support/devices.h"

namespace bigtorch {
namespace {

const LoadOptions kAllOnGpu{.device_map = {{"", 0}}};
const LoadOptions kThreeTiers{.max_memory = {{0, "1.2MB"}, {"cpu", "0.7MB"}}};

struct SavedOnGpu : SavedMlp {
  SavedOnGpu() {
    const at::Tensor on_cpu = std::exchange(output, load(kAllOnGpu)->forward(input).cpu());
    EXPECT_TRUE(close(output, on_cpu, 1e-4));
  }

  /// Several passes are in flight before the first result is read.
  void expect_exact(nn::Sequential model) const {
    const at::Tensor on_gpu = input.to(gpu(0));
    std::vector<at::Tensor> results(4);
    for (auto& result : results) result = model->forward(on_gpu);
    for (const auto& result : results) EXPECT_TRUE(identical(result, output));
  }
};

using simulator::setting;

}  // namespace

TEST(Device, GpuRamAndDiskWorkTogether) {
  REQUIRE_ACCELERATORS(1);
  SavedOnGpu saved;
  saved.expect_exact(saved.load(kThreeTiers));
  for (const auto& [device, bytes] : saved.report.counters().peak_bytes) {
    EXPECT_GT(bytes, 256 * 256 * 4);
    EXPECT_TRUE(device.is_disk() || bytes <= kThreeTiers.max_memory.at(device));
  }
  saved.expect_exact(
      saved.load({.device_map = "sequential", .max_memory = kThreeTiers.max_memory}));
}

TEST(Device, CpuAndDiskOffload) {
  REQUIRE_ACCELERATORS(1);
  SavedOnGpu saved;
  const nn::Sequential model = saved.reference;
  cpu_offload(model, {.execution_device = 0});
  EXPECT_TRUE(is_offloaded(model->parameters()[0]) && model->parameters()[0].device() == gpu(0));
  saved.expect_exact(model);
  undispatch_model(model, {.device = 0});
  saved.expect_exact(model);
  disk_offload(model, saved.folder);
  saved.expect_exact(model);
}

TEST(Device, CastsHappenOnTheWay) {
  REQUIRE_ACCELERATORS(1);
  SavedMlp saved;
  save_model(saved.reference, saved.folder, {.dtype = at::kBFloat16});
  const at::Tensor expected = saved.load({.device_map = {{"", "cpu"}}})->forward(saved.input);
  EXPECT_TRUE(close(saved.load(kThreeTiers)->forward(saved.input), expected, 1e-4));
  EXPECT_TRUE(close(
      saved.load({.max_memory = {{0, "900kB"}, {"cpu", "400kB"}}, .compute_dtype = at::kFloat})
          ->forward(saved.input),
      expected, 1e-4));
  EXPECT_TRUE(
      close(saved.load({.max_memory = {{0, "100kB"}, {"cpu", "1MB"}}})->forward(saved.input),
            expected, 1e-4));
}

TEST(Device, ThreadsOnTheirOwnStreams) {
  REQUIRE_ACCELERATORS(1);
  SavedOnGpu saved;
  const nn::Sequential model = saved.load(kThreeTiers);
  detail::current_stream(gpu(0)).synchronize();
  std::vector<std::jthread> threads(3);
  for (auto& thread : threads) {
    thread = std::jthread([&] {
      const c10::StreamGuard stream(detail::side_stream(gpu(0)));
      saved.expect_exact(model);
    });
  }
}

TEST(Device, ActivationsFollowWeightsAcrossGpus) {
  REQUIRE_ACCELERATORS(2);
  ModelForTest model = empty_model_for_test();
  load_checkpoint_and_dispatch(
      model, fixture("model_for_test/pt_model.bin"),
      {.device_map = {{"linear1", 0}, {"batchnorm", "disk"}, {"linear2", 1}}});
  EXPECT_TRUE(computes_as_python(model));
  EXPECT_EQ(model(torch::ones({1, 3})).device(), gpu(1));
}

TEST(Device, ATieTakesMemoryOnce) {
  REQUIRE_ACCELERATORS(1);
  const nn::Sequential model = mlp(256, 3);
  retie_parameters(model, {{"0.weight", "1.weight", "2.weight"}});
  const LoadReport report = dispatch_model(model, {{"0", "cpu"}, {"1", 0}, {"2", "cpu"}});
  EXPECT_EQ(find_tied_parameters(model).size(), 1U);
  EXPECT_LT(report.counters().peak_bytes.at(0), 2 * 256 * 256 * 4);
}

TEST(Simulated, SlowCopiesAreWaitedFor) {
  SavedOnGpu saved;
  const auto slow = setting(simulator::settings.copy_bytes_per_second, 1e8);
  saved.expect_exact(saved.load(kAllOnGpu));
  saved.expect_exact(saved.load(kThreeTiers));
}

TEST(Simulated, ABufferOutlivesSlowKernels) {
  SavedOnGpu saved;
  const auto slow = setting(simulator::settings.kernel_microseconds, 20'000);
  saved.expect_exact(saved.load(kThreeTiers));
}

TEST(Simulated, ALoadUsesPinnedStagingAndFewAllocations) {
  SavedMlp saved(1024, 16);
  const std::int64_t allocations = simulator::totals.allocations;
  const std::int64_t pageable = simulator::totals.pageable_upload_bytes;
  simulator::totals.pinned.peak = 0;
  const nn::Sequential model = saved.load(kAllOnGpu);
  EXPECT_EQ(simulator::totals.allocations - allocations, 1);
  EXPECT_EQ(simulator::totals.pageable_upload_bytes, pageable);
  EXPECT_LE(simulator::totals.pinned.peak, detail::kReaders * detail::kChunkBytes);
}

TEST(Simulated, ItRunsWhenPinningFails) {
  SavedOnGpu saved;
  const auto unpinned = setting(simulator::settings.can_pin, false);
  saved.expect_exact(saved.load(kThreeTiers));
}

TEST(Simulated, BudgetsComeFromFreeMemory) {
  SavedOnGpu saved;
  const auto small = setting<std::int64_t>(simulator::settings.capacity, 1'500'000);
  EXPECT_EQ(get_max_memory().at(1), 1'500'000);
  saved.expect_exact(saved.load({}));
  EXPECT_GT(saved.report.streamed_bytes, 0);
}

TEST(Simulated, OutOfMemorySaysWhatToLowerAndFreesWhatWasTaken) {
  SavedMlp saved;
  const auto small = setting<std::int64_t>(simulator::settings.capacity, 1'000'000);
  const auto& totals = simulator::totals;
  const auto taken = [&] {
    return totals.device[0].now + totals.device[1].now + totals.pinned.now;
  };
  const std::int64_t before = taken();
  EXPECT_ERROR_OF(BudgetError, saved.load({.device_map = {{"", 1}, {"0", 0}}}),
                  "Lower max_memory for device 1");
  EXPECT_EQ(taken(), before);
}

TEST(Simulated, OffloadingFreesWhatLeavesTheDevice) {
  SavedMlp saved;
  const std::int64_t before = simulator::totals.device[0].now;
  nn::Sequential model = saved.empty();
  model->register_buffer("table", torch::arange(8.0));
  load_checkpoint_and_dispatch(model, saved.folder, kAllOnGpu);
  const LoadReport report =
      dispatch_model(model, {{"", "cpu"}, {"0", 0}}, {.max_memory = {{0, "600kB"}}});
  EXPECT_LE(simulator::totals.device[0].now - before, 600'000);
  EXPECT_GT(report.resident_bytes, 256 * 256 * 4);
  EXPECT_TRUE(close(model->forward(saved.input), saved.output, 1e-4));
}

TEST(Simulated, AMaskIsCopiedOnceUntilItChanges) {
  SavedMlp saved;
  const at::Tensor x = saved.load(kAllOnGpu)->forward(saved.input);
  const at::Tensor mask = torch::zeros({2, 256});
  const std::int64_t before = simulator::totals.pageable_upload_bytes;
  EXPECT_TRUE(identical(x + mask + mask + mask, x));
  EXPECT_EQ(simulator::totals.pageable_upload_bytes - before, 2 * 256 * 4);
  mask.data_ptr<float>()[0] = 1;
  EXPECT_TRUE(identical(x + mask, x.cpu() + mask));
}

}  // namespace bigtorch
