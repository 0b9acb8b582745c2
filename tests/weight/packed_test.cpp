#include "support/devices.h"
#include "support/gguf.h"
#include "support/process.h"

namespace bigtorch {
namespace {

/// A model that has only the tensors of `shapes`, which are empty.
ModulePtr empty_model_like(const StateDict& shapes, at::ScalarType dtype = at::kFloat) {
  return init_empty_weights([&] {
    StateDict parameters;
    for (const auto& [name, value] : shapes)
      parameters.set(name, torch::empty(value.sizes(), dtype));
    return group({}, parameters);
  });
}

double relative_error(const at::Tensor& got, const at::Tensor& wanted) {
  return ((got.cpu().to(at::kDouble) - wanted).norm() / wanted.norm()).item<double>();
}

/// One weight "w" of a GGUF file after the rules, loaded in each way, and its values.
struct PackedWeight {
  explicit PackedWeight(const GgufBuilder& file, KeyRules key_rules = {})
      : path(file.write(folder)),
        rules(std::move(key_rules)),
        values(apply_rules(rules, Checkpoint(path).tensors()).at("w").read()) {}

  at::Tensor load(LoadOptions options) {
    const ModulePtr model = empty_model_like({{"w", values}});
    options.rules = rules;
    if (values.dim() == 3) options.expert_modules = {"w"};
    report = load_checkpoint_and_dispatch(model, path, options);
    return model->parameters()[0];
  }

  /// Whether it takes `bytes` and acts as its values, resident, streamed and streamed in blocks.
  void expect_packed(std::int64_t bytes) {
    const at::Tensor input = torch::randn({2, values.size(-1)});
    const at::Tensor rows = torch::tensor({values.size(-2) - 1, std::int64_t{0}, std::int64_t{3}});
    const auto matrix = [](const at::Tensor& w) { return w.dim() == 3 ? w[1] : w; };
    at::Tensor resident;
    for (const LoadOptions& options : {on_cpu(), on_disk(), within(bytes * 3 / 4)}) {
      const at::Tensor w = load(options);
      EXPECT_EQ(report.resident_bytes + report.streamed_bytes, bytes);
      EXPECT_TRUE(identical(w, values));
      EXPECT_TRUE(
          identical(torch::embedding(matrix(w), rows), torch::embedding(matrix(values), rows)));
      const at::Tensor product = torch::linear(input, matrix(w));
      EXPECT_LT(relative_error(product, torch::linear(input, matrix(values))), 1e-4);
      if (!resident.defined()) resident = product;
      EXPECT_TRUE(identical(product, resident));
    }
  }

  TempFolder folder;
  fs::path path;
  KeyRules rules;
  at::Tensor values;
  LoadReport report;
};

constexpr std::int64_t kQ4KRow = 2 * 144;
constexpr std::int64_t kQ6KRow = 2 * 210;

TEST(Packed, AWeightCountsAtItsPackedSizeAndGivesTheSameBitsWhereverItIs) {
  PackedWeight(GgufBuilder().tensor("w", kQ4_K, {700, 512})).expect_packed(700 * kQ4KRow);
}

TEST(Packed, AnExpertIsSlicedFromItsStackWithoutReadingTheOthers) {
  PackedWeight weight(GgufBuilder().tensor("w", kQ4_K, {8, 100, 512}));
  weight.expect_packed(800 * kQ4KRow);
  (void)torch::linear(torch::randn({1, 512}), weight.load(on_disk())[5]);
  EXPECT_EQ(weight.report.counters().bytes_read, 100 * kQ4KRow);
}

TEST(Packed, RulesThatKeepRowsWholeKeepAWeightPacked) {
  const auto file = [](at::IntArrayRef sizes, std::uint32_t second) {
    return GgufBuilder().tensor("a", kQ4_K, sizes).tensor("b", second, sizes);
  };
  PackedWeight(file({900, 512}, kQ4_K), {rules::split("a", {"x", "w"}, 0, {200, 700})})
      .expect_packed(700 * kQ4KRow);
  for (const auto& [type, row] : {std::pair(kQ4_K, kQ4KRow), std::pair(kQ6_K, kQ6KRow)}) {
    PackedWeight(file({300, 512}, type), {rules::concatenate({"a", "b"}, "w")})
        .expect_packed(300 * (kQ4KRow + row));
    PackedWeight(file({300, 512}, type), {rules::stack({"a", "b"}, "w")})
        .expect_packed(300 * (kQ4KRow + row));
    PackedWeight(file({3, 100, 512}, type), {rules::concatenate({"a", "b"}, "w", 1)})
        .expect_packed(300 * (kQ4KRow + row));
  }
}

TEST(Packed, LlamasQueriesStayPackedAloneAndFused) {
  const GgufBuilder file = GgufBuilder()
                               .value("general.architecture", "llama")
                               .value("llama.attention.head_count", 40)
                               .tensor("blk.0.attn_q.weight", kQ4_K, {640, 512})
                               .tensor("blk.0.attn_v.weight", kQ6_K, {32, 512});
  PackedWeight(file, {rules::rename("*.q_proj.weight", "w")}).expect_packed(640 * kQ4KRow);
  PackedWeight(file, {rules::concatenate({"*.v_proj.weight", "*.q_proj.weight"}, "w")})
      .expect_packed(640 * kQ4KRow + 32 * kQ6KRow);
  // The cut is inside a head, whose other rows are kept too.
  PackedWeight(file, {rules::split("*.q_proj.weight", {"x", "w"}, 0, {21, 619})})
      .expect_packed(624 * kQ4KRow);
}

TEST(Packed, RulesThatCutRowsGiveTheDecodedValues) {
  const GgufBuilder file = GgufBuilder().tensor("a", kQ8_0, {64, 64}).tensor("b", kQ8_0, {64, 64});
  for (const KeyRules& rules : {KeyRules{rules::transpose("a"), rules::rename("a", "w")},
                                KeyRules{rules::split("a", {"x", "w"}, 1)},
                                KeyRules{rules::concatenate({"a", "b"}, "w", 1)}}) {
    PackedWeight weight(file, rules);
    EXPECT_TRUE(identical(weight.load(on_cpu()), weight.values));
    EXPECT_TRUE(identical(weight.load(on_disk()), weight.values));
  }
}

TEST(Packed, EveryOpSeesTheDecodedValuesInTheModelsDtype) {
  PackedWeight weight(GgufBuilder().tensor("w", kQ5_1, {40, 96}));
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16, at::kHalf, at::kDouble}) {
    const at::Tensor w = weight.load({.dtype = dtype});
    const at::Tensor values = weight.values.to(dtype);
    EXPECT_EQ(weight.report.resident_bytes, 40 * 3 * 24);
    EXPECT_TRUE(identical(w * 2, values * 2));
    EXPECT_TRUE(identical(w.t().narrow(0, 7, 30), values.t().narrow(0, 7, 30)));
    const at::TensorOptions options = at::TensorOptions(dtype).device(w.device());
    const double tolerance = at::isReducedFloatingType(dtype) ? 1e-2 : 1e-4;
    for (const int rows : {1, 16, 150}) {
      const at::Tensor x = torch::randn({rows, 96}, options);
      const at::Tensor y = torch::randn({rows, 40}, options);
      const auto exact = [](const at::Tensor& tensor) { return tensor.cpu().to(at::kDouble); };
      EXPECT_LT(relative_error(torch::linear(x, w), exact(x).mm(exact(values).t())), tolerance);
      EXPECT_LT(relative_error(y.mm(w), exact(y).mm(exact(values))), tolerance);
    }
  }
  at::Tensor infinite = torch::zeros({1, 96});
  infinite[0][3] = INFINITY;
  EXPECT_TRUE(identical(torch::linear(infinite, weight.load(on_cpu())),
                        torch::linear(infinite, weight.values)));
}

TEST(Packed, ATiedHeadSharesThePackedEmbedding) {
  const TempFolder folder;
  const fs::path path = GgufBuilder().tensor("embed.weight", kQ8_0, {50, 64}).write(folder);
  const ModulePtr model = init_empty_weights([] {
    const nn::Embedding embed(50, 64);
    return group({{"embed", embed}, {"head", group({}, {{"weight", embed->weight}})}});
  });
  EXPECT_EQ(load_checkpoint_and_dispatch(model, path).resident_bytes, 50 * 2 * 34);
  EXPECT_TRUE(
      identical(model->named_parameters()["head.weight"], load_state_dict(path)["embed.weight"]));
}

TEST(Packed, AModelWithGgufsOwnNamesGetsTheStoredRows) {
  const TempFolder folder;
  const fs::path path = GgufBuilder()
                            .value("general.architecture", "llama")
                            .value("llama.attention.head_count", 2)
                            .tensor("blk.0.attn_q.weight", kQ8_0, {16, 32})
                            .write(folder);
  const ModulePtr model = init_empty_weights([] {
    const nn::Linear q(nn::LinearOptions(32, 16).bias(false));
    return group({{"blk", group({{"0", group({{"attn_q", q}})}})}});
  });
  load_checkpoint_and_dispatch(model, path);
  EXPECT_TRUE(
      identical(model->parameters()[0],
                Checkpoint(path, {.keep_gguf_names = true}).at("blk.0.attn_q.weight").read()));
}

TEST(Packed, SavingAndLoadingInPlaceGiveOrdinaryValues) {
  PackedWeight weight(GgufBuilder().tensor("w", kQ4_K, {20, 256}));
  const ModulePtr model = empty_model_like({{"w", weight.values}});
  for (const LoadOptions& options : {LoadOptions(), on_disk()}) {
    const TempFolder saved;
    load_checkpoint_and_dispatch(model, weight.path, options);
    save_model(model, saved);
    EXPECT_TRUE(identical(load_state_dict(saved), {{"w", weight.values}}));
  }
  const ModulePtr plain = empty_model_like({{"w", weight.values}});
  load_checkpoint_in_model(plain, weight.path);
  EXPECT_EQ(*plain->parameters()[0].data_ptr<float>(), weight.values[0][0].item<float>());
}

TEST(Packed, ABufferIsDecodedSoThatItCanBeWritten) {
  PackedWeight weight(GgufBuilder().tensor("w", kQ8_0, {4, 32}));
  const ModulePtr model = group({}, {}, {{"w", torch::zeros({4, 32})}});
  load_checkpoint_and_dispatch(model, weight.path);
  EXPECT_TRUE(identical(model->buffers()[0].add_(1), weight.values + 1));
}

TEST(Packed, TheProcessGrowsByThePackedSizeOrByTheBudget) {
  SKIP_IF_SANITIZED();
  // 19 MB of blocks stand for 134 MB of values.
  const TempFolder folder;
  const fs::path path = GgufBuilder().tensor("w", kQ4_K, {16384, 2048}).write(folder);
  const auto growth = [&](const LoadOptions& options) {
    return memory_growth([&] {
      const ModulePtr model = empty_model_like({{"w", torch::empty({16384, 2048}, at::kMeta)}});
      load_checkpoint_and_dispatch(model, path, options);
      for (const int rows : {1, 8})
        (void)torch::linear(torch::ones({rows, 2048}), model->parameters()[0]);
    });
  };
  // The first run also loads LibTorch's code.
  (void)growth(within("4MB"));
  EXPECT_LT(growth(within("4MB")), 8'000'000);
  EXPECT_LT(growth(on_cpu()), 26'000'000);
}

TEST(DevicePacked, EveryTypeGivesItsValuesOnAnAcceleratorResidentOrStreamed) {
  REQUIRE_ACCELERATORS(1);
  for (const std::uint32_t type : kBlockTypes) {
    PackedWeight weight(GgufBuilder()
                            .value("general.architecture", "llama")
                            .value("llama.attention.head_count", 14)
                            .tensor("blk.0.attn_q.weight", type, {420, 512}),
                        {rules::rename("*.q_proj.weight", "w")});
    const at::Tensor resident = weight.load({.device_map = {{"", 0}}});
    const at::Tensor streamed = weight.load({.max_memory = {{0, "50kB"}, {"cpu", "10MB"}}});
    EXPECT_GT(weight.report.streamed_bytes, 0);
    EXPECT_EQ(resident.device(), gpu(0));
    EXPECT_TRUE(identical(resident, weight.values)) << type;
    for (const int rows : {1, 11, 40}) {
      const at::Tensor input = torch::randn({rows, 512});
      for (const at::Tensor& w : {resident, streamed}) {
        EXPECT_LT(relative_error(torch::linear(input.to(gpu(0)), w), input.mm(weight.values.t())),
                  1e-4)
            << type << ", " << rows << " rows";
      }
    }
  }
}

}  // namespace
}  // namespace bigtorch
