#include "support/devices.h"
#include "support/instruction_sets.h"
#include "support/models.h"

namespace bigtorch {
namespace {

at::Tensor computing_in(at::ScalarType dtype, const at::Tensor& values, LoadOptions options) {
  options.compute_dtype = dtype;
  return loaded_weight(values, options);
}

double error_of_product(const at::Tensor& input, const at::Tensor& weight,
                        const at::Tensor& values) {
  const at::Tensor exact = torch::linear(input.to(at::kDouble), values.to(at::kDouble));
  const at::Tensor got = torch::linear(input.to(weight.device()), weight).cpu();
  return ((got - exact).norm() / exact.norm()).item<double>();
}

TEST(Halves, ARowsProductIsTheSameInAnyBatchAndWhereverTheWeightIs) {
  torch::manual_seed(0);
  for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
    for (const std::int64_t length : {7, 1091}) {
      const at::Tensor values = torch::randn({131, length}, dtype);
      const at::Tensor input = torch::randn({140, length});
      const at::Tensor resident = computing_in(at::kFloat, values, on_cpu());
      const at::Tensor streamed = computing_in(at::kFloat, values, on_disk());
      for_each_instruction_set([&](bool has_vectors) {
        EXPECT_LT(error_of_product(input, resident, values), 1e-6);
        if (!has_vectors) return;
        const at::Tensor all = torch::linear(input, resident);
        EXPECT_TRUE(
            identical(torch::linear(input, resident.narrow(0, 5, 100)), all.narrow(1, 5, 100)));
        for (const int rows : {1, 2, 3, 4, 5, 6, 7, 8, 11, 16}) {
          for (const at::Tensor& weight : {resident, streamed})
            EXPECT_TRUE(identical(torch::linear(input.narrow(0, 120, rows), weight),
                                  all.narrow(0, 120, rows)))
                << rows << " rows of " << length;
        }
      });
    }
  }
}

TEST(Halves, AProductSeesEveryNumberAsLibTorchDoes) {
  for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
    const at::Tensor values = torch::arange(-32768, 32768, at::kShort).view(dtype).view({-1, 1});
    const at::Tensor weight = computing_in(at::kFloat, values, on_cpu());
    for_each_instruction_set([&](bool /*has_vectors*/) {
      EXPECT_TRUE(torch::linear(torch::ones({1, 1}), weight)
                      .allclose(values.t().to(at::kFloat), 0, 0, /*equal_nan=*/true));
    });
  }
}

TEST(Halves, AMatrixThatIsInTheComputeDtypeIsSummedInFp32AndRoundedOnce) {
  for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
    for (const std::int64_t length : {7, 1091, 1056}) {
      // Sums of such integers are exact in fp32 in any order, and not in a narrow dtype.
      const at::Tensor values = torch::randint(-8, 9, {131, length}, dtype);
      const at::Tensor bias = torch::randint(-8, 9, {131}, dtype);
      const at::Tensor input = torch::randint(-8, 9, {140, length}, dtype);
      const at::Tensor exact = input.to(at::kDouble).mm(values.t().to(at::kDouble));
      for (const LoadOptions& options : {on_cpu(), on_disk(), within(100'000)}) {
        const at::Tensor weight = computing_in(dtype, values, options);
        EXPECT_TRUE(is_offloaded(weight));
        EXPECT_TRUE(identical(weight.clone(), values));
        EXPECT_TRUE(
            identical(torch::embedding(weight, torch::arange(3, 9)), values.slice(0, 3, 9)));
        for_each_instruction_set([&](bool has_vectors) {
          for (const int rows : {1, 2, 3, 8, 17, 140})
            EXPECT_TRUE(identical(torch::linear(input.slice(0, 0, rows), weight),
                                  exact.slice(0, 0, rows).to(dtype)))
                << rows << " rows of " << length;
          if (!has_vectors) return;
          EXPECT_TRUE(
              identical(torch::linear(input[0], weight, bias), (exact[0] + bias).to(dtype)));
        });
      }
    }
  }
}

TEST(Halves, AMatrixInTheComputeDtypeIsAsExactAsAnOrdinaryOneWithABias) {
  const at::Tensor values = torch::randint(-8, 9, {320, 320}, at::kBFloat16);
  const at::Tensor weight = computing_in(at::kBFloat16, values, on_cpu());
  const at::Tensor bias = torch::randint(-8, 9, {320}, at::kBFloat16);
  for_each_instruction_set([&](bool /*has_vectors*/) {
    for (const int rows : {2, 40}) {
      const at::Tensor x = torch::randint(-8, 9, {rows, 320}, at::kBFloat16);
      EXPECT_TRUE(identical(bias.addmm(x, weight), bias.addmm(x, values)));
      const at::Tensor exact =
          torch::linear(x.to(at::kDouble), values.to(at::kDouble), bias.to(at::kDouble));
      const auto error = [&](const at::Tensor& w) {
        return (torch::linear(x, w, bias) - exact).norm().item<double>();
      };
      EXPECT_LE(error(weight), error(values));
    }
  });
}

TEST(Halves, AModelInItsComputeDtypeNeedsNoRoomToConvertAndSavesAsItWas) {
  SavedMlp saved;
  saved.reference->to(at::kBFloat16);
  const MaxMemory budget{{"cpu", compute_module_sizes(saved.reference).at("")}};
  const TempFolder first;
  save_model(saved.reference, first);
  nn::Sequential model = saved.empty();
  const LoadReport report = load_checkpoint_and_dispatch(
      model, first, {.max_memory = budget, .compute_dtype = at::kBFloat16});
  EXPECT_EQ(report.streamed_bytes, 0);
  dispatch_model(model, report.device_map, {.max_memory = budget});
  const TempFolder second;
  save_model(model, second);
  EXPECT_TRUE(identical(load_state_dict(second), load_state_dict(first)));
  undispatch_model(model);
  EXPECT_FALSE(is_offloaded(model->parameters()[0]));
}

TEST(DeviceHalves, AMatrixInTheComputeDtypeIsAnOrdinaryTensor) {
  REQUIRE_ACCELERATORS(1);
  const at::Tensor values = torch::ones({4, 4}, at::kBFloat16);
  EXPECT_FALSE(is_offloaded(computing_in(at::kBFloat16, values, {.device_map = {{"", 0}}})));
}

TEST(Halves, ANarrowerComputeDtypeRoundsTheWeightFirst) {
  // In bf16 the two weights are equal.
  const at::Tensor values = torch::tensor({{1 + 0x1p-10, 1.0}}).to(at::kHalf);
  const at::Tensor input = torch::tensor({{1.0, -1.0}}).to(at::kBFloat16);
  EXPECT_EQ(torch::linear(input, computing_in(at::kBFloat16, values, on_cpu())).item<float>(), 0);
}

TEST(DeviceHalves, ProductsAreInFp32ResidentOrStreamed) {
  REQUIRE_ACCELERATORS(1);
  for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
    for (const std::int64_t length : {515, 520}) {
      const at::Tensor values = torch::randn({420, length}, dtype);
      for (const LoadOptions& options :
           {LoadOptions{.device_map = {{"", 0}}},
            LoadOptions{.max_memory = {{0, "1MB"}, {"cpu", "10MB"}}}}) {
        const at::Tensor weight = computing_in(at::kFloat, values, options);
        for (const int rows : {1, 11, 40})
          EXPECT_LT(error_of_product(torch::randn({rows, length}), weight, values), 1e-5);
      }
    }
  }
}

}  // namespace
}  // namespace bigtorch
