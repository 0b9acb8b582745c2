#include "support/devices.h"

namespace bigtorch {

TEST(Budget, ConvertFileSize) {
  const std::map<std::string, std::int64_t> sizes{{"0MB", 0},
                                                  {"100MB", 100'000'000},
                                                  {"2GiB", 2LL << 30},
                                                  {"512KiB", 512 << 10},
                                                  {"1.5GB", 1'500'000'000},
                                                  {"100KB", 100'000},
                                                  {"500", 500},
                                                  {"10 GB", 10'000'000'000},
                                                  {"1.5gb", 1'500'000'000},
                                                  {"1TB", 1'000'000'000'000},
                                                  {"4.1GB", 4'100'000'000}};
  for (const auto& [text, size] : sizes) EXPECT_EQ(convert_file_size_to_int(text), size) << text;
  for (const char* text : {"5MBB", "5k0MB", "-1GB", "", "GB", "nan", "1e30GB"}) {
    EXPECT_ERROR(convert_file_size_to_int(text), "not a size");
  }
  EXPECT_ERROR(convert_file_size_to_int("500M"), "ambiguous", "500MB", "500MiB");
}

TEST(Budget, AnyNumberIsASize) {
  EXPECT_EQ((MaxMemory{{"cpu", 1000 / 3.0}, {0, 1.5e9}}), (MaxMemory{{"cpu", 333}, {0, "1.5GB"}}));
  for (const double number : {-0.5, std::nan("")}) EXPECT_ERROR(ByteSize{number}, "not a size");
}

TEST(Budget, ParseMaxMemory) {
  EXPECT_EQ(parse_max_memory("0=10GiB, cpu = 300"), (MaxMemory{{"cpu", 300}, {"cuda:0", "10GiB"}}));
  EXPECT_ERROR(parse_max_memory("2GB"), "DEVICE=SIZE");
  EXPECT_ERROR(parse_max_memory("ram=2GB"), "'ram'");
  EXPECT_ERROR(parse_max_memory("0=1,cuda:0=2"), "two budgets");
}

TEST(Budget, GetMaxMemoryOrdersDevices) {
  std::string order;
  for (const auto& [device, size] : get_max_memory({{"disk", 1}, {"cpu", 1}, {10, 1}, {2, 1}}))
    order += device.str() + " ";
  EXPECT_EQ(order, "2 10 cpu disk ");
  EXPECT_GT(get_max_memory().at("cpu"), 0);
}

TEST(DeviceBudget, AnIntegratedGpuAndTheCpuDoNotBothGetTheRam) {
  REQUIRE_ACCELERATORS(1);
  const auto before =
      std::exchange(detail::accelerator_hooks().is_integrated, [](int) { return true; });
  const MaxMemory budgets = get_max_memory();
  SavedMlp saved;
  nn::Sequential model = saved.load({});
  detail::accelerator_hooks().is_integrated = before;
  EXPECT_GT(budgets.at(0), 0);
  EXPECT_FALSE(budgets.contains("cpu"));
  EXPECT_TRUE(close(model->forward(saved.input), saved.output));
}

TEST(Budget, HonoursCgroupLimits) {
  const TempFolder root;
  root.write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:    8000 kB\n");
  root.write("proc/self/cgroup", "0::/pod/app\n");
  root.write("sys/fs/cgroup/pod/app/memory.max", "max\n");
  EXPECT_EQ(detail::available_ram(root), 8000 * 1024);

  root.write("sys/fs/cgroup/pod/memory.max", "5000\n");
  root.write("sys/fs/cgroup/pod/memory.current", "3000\n");
  root.write("sys/fs/cgroup/pod/memory.stat", "anon 2000\ninactive_file 700\nactive_file 300\n");
  EXPECT_EQ(detail::available_ram(root), 3000);

  root.write("proc/self/cgroup", "5:cpu:/x\n4:memory:/docker/abc\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n");
  root.write("sys/fs/cgroup/memory/memory.usage_in_bytes", "1500\n");
  EXPECT_EQ(detail::available_ram(root), 2500);
}

TEST(Budget, GetBalancedMemory) {
  const auto balanced = [](const MaxMemory& budgets) {
    return get_balanced_memory(ModelForTest(), {budgets});
  };
  for (const MaxMemory& kept : {MaxMemory{{0, 200}, {1, 200}},
                                {{0, 200}, {2, 200}},
                                {{0, 300}, {"cpu", 1000}},
                                {{0, 0}, {"cpu", 100}}}) {
    EXPECT_EQ(balanced(kept), kept);
  }
  EXPECT_EQ(balanced({{0, 300}, {1, 300}}), (MaxMemory{{0, 215}, {1, 300}}));
  EXPECT_EQ(balanced({{0, 300}, {1, 500}}), (MaxMemory{{0, 215}, {1, 500}}));
  EXPECT_EQ(balanced({{0, 0}, {1, 300}, {2, 300}}), (MaxMemory{{0, 0}, {1, 215}, {2, 300}}));
}

TEST(Budget, GetBalancedMemoryLowZero) {
  const auto low = [](const MaxMemory& budgets) {
    return get_balanced_memory(ModelForTest(), {.max_memory = budgets, .low_zero = true});
  };
  for (const int other : {1, 2, 3})
    EXPECT_EQ(low({{0, 300}, {other, 300}}), (MaxMemory{{0, 0}, {other, 300}}));
  EXPECT_EQ(low({{0, 300}, {1, 0}, {2, 300}}), (MaxMemory{{0, 0}, {1, 0}, {2, 300}}));
  EXPECT_EQ(low({{0, 200}, {2, 200}}), (MaxMemory{{0, 36}, {2, 200}}));
}

}  // namespace bigtorch
