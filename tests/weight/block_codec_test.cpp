#include "bigtorch/detail/weight/packed.h"
#include "support/gguf.h"
#include "support/instruction_sets.h"

namespace bigtorch {
namespace {

/// A random weight of one block type, and its codec. It is Llama's q if it has `heads`.
struct BlockWeight {
  BlockWeight(std::uint32_t type, std::int64_t rows, std::int64_t length, std::uint32_t heads = 0,
              const std::optional<std::string>& bytes = {}) {
    const TempFolder folder;
    const Checkpoint checkpoint(GgufBuilder()
                                    .value("general.architecture", heads > 0 ? "llama" : "other")
                                    .value("llama.attention.head_count", heads)
                                    .tensor("blk.0.attn_q.weight", type, {rows, length}, bytes)
                                    .write(folder));
    const LazyTensor& tensor = checkpoint.tensors().begin()->second;
    const detail::StoredWeight matrix = detail::packed_weight(tensor).value();
    codec = matrix.codec;
    stored = {{0, rows}, {matrix.parts[0].source.read()}};
    values = tensor.read();
  }

  /// The relative norm of the product's error, in the worst row of the input.
  [[nodiscard]] double error(const at::Tensor& input) const {
    const at::Tensor exact = input.to(at::kDouble).mm(values.to(at::kDouble).t());
    return ((codec->multiply(input, stored) - exact).norm(2, 1) / exact.norm(2, 1))
        .max()
        .item<double>();
  }

  std::shared_ptr<const detail::Codec> codec;
  detail::StoredRows stored;
  at::Tensor values;
};

TEST(BlockCodec, EachInstructionSetDecodesAsTheGgufPackage) {
  // Without vectors, the decoder is the one that the CUDA kernels use.
  const StateDict expected = load_state_dict(fixture("gguf/types.safetensors"));
  for_each_instruction_set([&](bool /*has_vectors*/) {
    EXPECT_TRUE(identical(load_state_dict(fixture("gguf/types.gguf")), expected));
  });
}

TEST(BlockCodec, ProductsAgreeWithDecodingAndThenMultiplying) {
  torch::manual_seed(0);
  for (const std::uint32_t type : kBlockTypes) {
    const BlockWeight weight(type, 37, 768);
    for_each_instruction_set([&](bool has_vectors) {
      if (!has_vectors) return;
      for (const int rows : {1, 3, 4, 5, 9, 16, 21})
        EXPECT_LT(weight.error(torch::randn({rows, 768})), 1e-4) << type << ", " << rows << " rows";
    });
  }
  EXPECT_LT(BlockWeight(kQ5_1, 20, 96).error(torch::rand({2, 96})), 1e-4);
}

TEST(BlockCodec, OutliersDoNotBlurTheOtherInputsEvenWhereTheirWeightsAreZero) {
  torch::manual_seed(0);
  std::string bytes = random_blocks(kQ8_0, 64 * 512);
  for (std::size_t row = 0; row < 64; ++row) bytes[row * 16 * 34 + 2 + 5] = 0;
  const BlockWeight weight(kQ8_0, 64, 512, 0, bytes);
  for (const double outlier : {30.0, 100.0, 1e3, 1e5}) {
    for (const int rows : {1, 16}) {
      const at::Tensor input = torch::randn({rows, 512});
      input[rows - 1][5] = outlier;
      EXPECT_LT(weight.error(input), 3e-4) << outlier << ", " << rows << " rows";
    }
  }
  for (const double size : {1e-30, 1e30})
    EXPECT_LT(weight.error(torch::randn({2, 512}) * size), 1e-4);
}

TEST(BlockCodec, AProductHasTheSameBitsHoweverTheWeightIsCut) {
  torch::manual_seed(0);
  for (const std::uint32_t heads : {0, 5}) {
    const BlockWeight weight(kQ4_K, 400, 512, heads);
    for (const int rows : {1, 11}) {
      const at::Tensor input = torch::randn({rows, 512});
      std::vector<at::Tensor> blocks;
      for (const detail::RowRange range : {detail::RowRange{0, 1}, {1, 83}, {83, 400}})
        blocks.push_back(weight.codec->multiply(input, weight.codec->narrow(weight.stored, range)));
      EXPECT_TRUE(identical(torch::cat(blocks, 1), weight.codec->multiply(input, weight.stored)));
      EXPECT_LT(weight.error(input), 1e-4);
    }
  }
}

TEST(BlockCodec, NarrowFloatsAreMultipliedInFp32AndRoundedOnce) {
  const BlockWeight weight(kQ6_K, 8, 256);
  for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
    const at::Tensor input = torch::randn({256, 2}).to(dtype).t();
    EXPECT_TRUE(identical(weight.codec->multiply(input, weight.stored),
                          weight.codec->multiply(input.to(at::kFloat), weight.stored).to(dtype)));
  }
}

TEST(BlockCodec, InputsThatIntegersCannotHoldAreLeftToLibTorch) {
  const BlockWeight weight(kQ4_0, 8, 64);
  const at::Tensor input = torch::zeros({2, 64});
  EXPECT_TRUE(weight.codec->multiply(input, weight.stored).equal(torch::zeros({2, 8})));
  EXPECT_FALSE(weight.codec->multiply(input.to(at::kDouble), weight.stored).defined());
  for (const float value : {INFINITY, NAN}) {
    input[1][40] = value;
    EXPECT_FALSE(weight.codec->multiply(input, weight.stored).defined());
  }
}

}  // namespace
}  // namespace bigtorch
