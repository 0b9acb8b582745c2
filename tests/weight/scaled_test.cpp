// The loops for schemes in safetensors, on random codes. schemes_test.cpp holds the decoded values
// to each scheme's reference, and these tests hold the products to the decoded values.

#include "support/instruction_sets.h"
#include "support/models.h"
#include "support/process.h"

namespace bigtorch {
namespace {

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
      }
    }
  });
}

TEST(ScaledProducts, IntegersOfEveryWidthInGroupsOfAnySizeAndOrder) {
  torch::manual_seed(0);
  constexpr std::int64_t kRows = 53;
  constexpr std::int64_t kLength = 1120;
  for (int bits = 1; bits <= 8; ++bits) {
    for (const auto& [size, is_shuffled] :
         {std::pair(16, false), {96, false}, {20, false}, {32, true}}) {
      SCOPED_TRACE(c10::str(bits, " bits in groups of ", size));
      const std::int64_t groups = (kLength + size - 1) / size;
      StateDict tensors{{"x.weight_packed", random_words({kRows, kLength * bits / 32})},
                        {"x.weight_shape", torch::tensor({kRows, kLength})},
                        {"x.weight_scale",
                         torch::randn({kRows, groups}, size == 16 ? at::kBFloat16 : at::kHalf)}};
      if (size != 16)
        tensors.set("x.weight_zero_point", random_words({(kRows * bits + 31) / 32, groups}));
      if (is_shuffled) tensors.set("x.weight_g_idx", torch::randint(groups, {kLength}, at::kInt));
      expect_right_products(
          tensors,
          c10::str(R"("quant_method": "compressed-tensors", "config_groups": {"a": {"weights": )",
                   R"({"type": "int", "strategy": "group", "num_bits": )", bits,
                   R"(, "group_size": )", size, "}}}"));
    }
  }
}

TEST(ScaledProducts, EachKindOfFp8InBlocks) {
  torch::manual_seed(0);
  for (const at::ScalarType dtype : {at::kFloat8_e4m3fn, at::kFloat8_e5m2, at::kFloat8_e4m3fnuz}) {
    for (const std::int64_t length : {1120, 1100}) {
      SCOPED_TRACE(c10::str(dtype, " in rows of ", length));
      expect_right_products({{"x.weight", torch::randn({53, length}).to(dtype)},
                             {"x.weight_scale_inv", torch::rand({4, 9})}},
                            R"("quant_method": "fp8", "weight_block_size": [16, 128])");
    }
  }
}

TEST(ScaledProducts, TablesOfSixteenNumbers) {
  torch::manual_seed(0);
  const std::string state = R"({"quant_type": "nf4", "blocksize": 64, "shape": [54, 1120]})";
  const at::Tensor nf4 =
      load_state_dict(fixture("schemes/bnb_nf4"), {.keep_codes = true}).at("x.weight.quant_map");
  for (const at::Tensor& table : {nf4, torch::linspace(-1.5, 1.4, 16).sin()}) {
    expect_right_products(
        {{"x.weight", torch::randint(256, {54 * 560, 1}, at::kByte)},
         {"x.weight.absmax", torch::rand({54 * 1120 / 64})},
         {"x.weight.quant_map", table},
         {"x.weight.quant_state.bitsandbytes__nf4",
          torch::tensor(std::vector<std::uint8_t>(state.begin(), state.end()), at::kByte)}},
        R"("quant_method": "bitsandbytes")");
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
