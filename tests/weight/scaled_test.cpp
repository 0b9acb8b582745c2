// The loops for schemes in safetensors, on random codes. schemes_test.cpp holds the decoded values
// to each scheme's reference, and these tests hold the products to the decoded values.

#include "support/instruction_sets.h"
#include "support/models.h"
#include "support/process.h"

namespace bigtorch {
namespace {

constexpr std::array kFp8Kinds{at::kFloat8_e4m3fn, at::kFloat8_e5m2, at::kFloat8_e4m3fnuz,
                               at::kFloat8_e5m2fnuz};

at::Tensor random_words(at::IntArrayRef sizes) {
  return torch::randint(INT32_MIN, INT32_MAX, sizes, at::kInt);
}

ModulePtr empty_matrix(std::int64_t rows, std::int64_t length) {
  return init_empty_weights([&] {
    return group({{"x", group({}, {{"weight", torch::empty({rows, length})}})}});
  });
}

/// Each way to multiply serves some numbers of rows. The last row has an outlier.
void expect_right_products(const StateDict& tensors, const std::string& config) {
  const TempFolder folder;
  folder.save(tensors);
  folder.write("config.json", R"({"quantization_config": {)" + config + "}}");
  const at::Tensor values = load_state_dict(folder).at("x.weight").to(at::kDouble);
  const ModulePtr model = empty_matrix(values.size(0), values.size(1));
  load_checkpoint_and_dispatch(model, folder, on_cpu());
  const at::Tensor weight = model->parameters()[0];
  const ModulePtr streamed = empty_matrix(values.size(0), values.size(1));
  load_checkpoint_and_dispatch(streamed, folder, on_disk());
  for_each_instruction_set([&](bool has_vectors) {
    for (const int rows : {1, 2, 3, 7, 17}) {
      const at::Tensor input = torch::randn({rows, values.size(1)}) + 1;
      input[rows - 1][5] = 1000;
      const at::Tensor exact = torch::linear(input.to(at::kDouble), values);
      const at::Tensor got = torch::linear(input, weight);
      EXPECT_LT(((got - exact).norm(2, 1) / exact.norm(2, 1)).max().item<double>(), 1e-4) << rows;
      if (has_vectors) {
        EXPECT_TRUE(identical(torch::linear(input, weight.narrow(0, 3, 30)), got.narrow(1, 3, 30)))
            << rows;
        EXPECT_TRUE(identical(torch::linear(input, streamed->parameters()[0]), got)) << rows;
      }
    }
  });
}

TEST(ScaledProducts, IntegersOfEveryWidthInGroupsOfAnySizeAndOrder) {
  torch::manual_seed(0);
  constexpr std::int64_t kRows = 53;
  for (int bits = 1; bits <= 8; ++bits) {
    for (const auto& [length, size, is_shuffled] : {std::tuple(1104, 16, false),
                                                    {1120, 96, false},
                                                    {1091, 96, false},
                                                    {7, 7, false},
                                                    {1120, 20, false},
                                                    {1091, 32, true}}) {
      SCOPED_TRACE(c10::str(bits, " bits in rows of ", length, " and groups of ", size));
      const std::int64_t groups = (length + size - 1) / size;
      StateDict tensors{{"x.weight_packed", random_words({kRows, (length * bits + 31) / 32})},
                        {"x.weight_shape", torch::tensor({kRows, std::int64_t{length}})},
                        {"x.weight_scale",
                         torch::randn({kRows, groups}, size == 16 ? at::kBFloat16 : at::kHalf)}};
      if (size != 16)
        tensors.set("x.weight_zero_point", random_words({(kRows * bits + 31) / 32, groups}));
      if (is_shuffled) tensors.set("x.weight_g_idx", torch::randint(groups, {length}, at::kInt));
      expect_right_products(
          tensors,
          c10::str(R"("quant_method": "compressed-tensors", "config_groups": {"a": {"weights": )",
                   R"({"type": "int", "strategy": "group", "num_bits": )", bits,
                   R"(, "group_size": )", size, "}}}"));
    }
  }
}

TEST(ScaledProducts, AScaleThatIsNotANumberSpoilsOnlyItsOwnRow) {
  const at::Tensor scales = torch::ones({3, 20}, at::kHalf);
  scales.select(1, 9).fill_(NAN);
  const TempFolder folder;
  folder.save({{"x.qweight", random_words({6, 20})},
               {"x.qzeros", random_words({3, 3})},
               {"x.scales", scales}});
  folder.write("config.json",
               R"({"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 16}})");
  const ModulePtr model = empty_matrix(20, 48);
  load_checkpoint_and_dispatch(model, folder, on_cpu());
  for_each_instruction_set([&](bool /*has_vectors*/) {
    EXPECT_TRUE(identical(torch::linear(torch::ones({48}), model->parameters()[0]).isnan(),
                          torch::arange(20) == 9));
  });
}

TEST(ScaledProducts, EachKindOfFp8InBlocks) {
  torch::manual_seed(0);
  for (const at::ScalarType dtype : kFp8Kinds) {
    for (const std::int64_t length : {1120, 1100}) {
      SCOPED_TRACE(c10::str(dtype, " in rows of ", length));
      expect_right_products({{"x.weight", torch::randn({53, length}).to(dtype)},
                             {"x.weight_scale_inv", torch::rand({4, 9})}},
                            R"("quant_method": "fp8", "weight_block_size": [16, 128])");
    }
  }
}

TEST(ScaledProducts, EachFp8CodeHasItsValueAndLeavesOtherRowsAlone) {
  // The rows are one code long, so a vector that is loaded from one holds those after it too.
  for (const at::ScalarType dtype : kFp8Kinds) {
    const at::Tensor codes = torch::arange(256).to(at::kByte).view(dtype).view({-1, 1});
    const TempFolder folder;
    folder.save({{"x.weight", codes}, {"x.weight_scale", torch::ones({1})}});
    const ModulePtr model = empty_matrix(256, 1);
    load_checkpoint_and_dispatch(model, folder, on_cpu());
    for_each_instruction_set([&](bool /*has_vectors*/) {
      for (const int rows : {1, 3}) {
        EXPECT_TRUE(torch::linear(torch::ones({rows, 1}), model->parameters()[0])
                        .allclose(codes.to(at::kFloat).t(), 0, 0, /*equal_nan=*/true))
            << dtype << " and " << rows << " rows";
      }
    });
  }
}

TEST(ScaledProducts, TablesOfSixteenNumbers) {
  torch::manual_seed(0);
  const at::Tensor nf4 =
      load_state_dict(fixture("schemes/bnb_nf4"), {.keep_codes = true}).at("x.weight.quant_map");
  // The blocks run on across rows, so these lengths leave groups of 32 and of 16.
  for (const int length : {1120, 1104}) {
    const std::string state =
        c10::str(R"({"quant_type": "nf4", "blocksize": 64, "shape": [52, )", length, "]}");
    for (const at::Tensor& table : {nf4, torch::linspace(-1.5, 1.4, 16).sin()}) {
      expect_right_products(
          {{"x.weight", torch::randint(256, {52 * length / 2, 1}, at::kByte)},
           {"x.weight.absmax", torch::rand({52 * length / 64})},
           {"x.weight.quant_map", table},
           {"x.weight.quant_state.bitsandbytes__nf4",
            torch::tensor(std::vector<std::uint8_t>(state.begin(), state.end()), at::kByte)}},
          R"("quant_method": "bitsandbytes")");
    }
  }
}

TEST(ScaledProducts, TransposingAndQuantisingStayWithinTheBudget) {
  SKIP_IF_SANITIZED();
  constexpr std::int64_t kSize = 4096;
  const auto expect_bounded = [&](const StateDict& tensors, const std::string& method,
                                  const std::string& quantize) {
    const TempFolder folder;
    folder.save(tensors);
    if (!method.empty())
      folder.write("config.json",
                   R"({"quantization_config": {"bits": 4, "group_size": 128, "quant_method": ")" +
                       method + "\"}}");
    LoadOptions options = within("4MiB");
    options.offload_folder = folder / "offload";
    options.quantize = quantize;
    const auto run = [&] {
      const ModulePtr model = empty_matrix(quantize.empty() ? 2 * kSize : kSize / 2, kSize);
      load_checkpoint_and_dispatch(model, folder, options);
      (void)torch::linear(torch::ones({1, kSize}), model->parameters()[0]);
    };
    // The first run also loads LibTorch's code.
    run();
    EXPECT_LT(memory_growth(run), 12 << 20) << method << quantize;
  };
  for (const std::string method : {"gptq", "awq"}) {
    expect_bounded({{"x.qweight", method == "awq" ? random_words({kSize, kSize / 4})
                                                  : random_words({kSize / 8, 2 * kSize})},
                    {"x.qzeros", random_words({32, kSize / 4})},
                    {"x.scales", torch::ones({32, 2 * kSize}, at::kHalf)}},
                   method, "");
  }
  expect_bounded({{"x.weight", torch::randn({kSize}, at::kBFloat16).expand({kSize / 2, kSize})}},
                 "", "q4_k");
}

}  // namespace
}  // namespace bigtorch
