// The expected values are those of each scheme's reference, from make_quantised_fixtures.py.

#include "formats/traps.h"
#include "support/devices.h"
#include "support/instruction_sets.h"

namespace bigtorch {
namespace {

fs::path scheme(const std::string& name) { return fixture("schemes/" + name); }

StateDict codes_of(const std::string& name) {
  return load_state_dict(scheme(name), {.keep_codes = true});
}

at::Tensor reference_values(const std::string& name) {
  return load_state_dict(scheme(name) / "values").begin()->second;
}

std::string config_of(const std::string& name) { return read_bytes(scheme(name) / "config.json"); }

/// A checkpoint of these tensors, with this config.json unless it is empty.
struct SchemeFolder : TempFolder {
  SchemeFolder(const StateDict& tensors, const std::string& config) {
    save(tensors);
    if (!config.empty()) write("config.json", config);
  }
};

std::string with_other_word(std::string text, const std::string& from, const std::string& to) {
  return text.replace(text.find(from), from.size(), to);
}

double relative_norm(const at::Tensor& got, const at::Tensor& wanted) {
  return ((got.cpu() - wanted).norm() / wanted.norm()).item<double>();
}

/// Loads the one weight of a checkpoint resident, streamed and on the best device, and checks that
/// it stays packed and acts as `values`.
void expect_packed_scheme(const fs::path& folder, const std::string& name, const at::Tensor& values,
                          const KeyRules& changes = {}, std::vector<LoadOptions> ways = {}) {
  const bool is_transposed = name.ends_with("down_proj");
  const auto matrix = [&](const at::Tensor& w) {
    const at::Tensor last = w.dim() == 3 ? w[-1] : w;
    return is_transposed ? last.t() : last;
  };
  const at::Tensor expected = matrix(values);
  const at::Tensor input = torch::randn({40, expected.size(1)});
  const at::Tensor rows = torch::tensor({expected.size(0) - 1, std::int64_t{0}, std::int64_t{5}});
  at::Tensor resident;
  ways.insert(ways.begin(), {on_cpu(), on_disk(), LoadOptions{}});
  for (LoadOptions& options : ways) {
    const ModulePtr model = model_like({{name, values}});
    options.rules = changes;
    const LoadReport report = load_checkpoint_and_dispatch(model, folder, options);
    const at::Tensor w = model->parameters()[0];
    EXPECT_TRUE(identical(w, values));
    EXPECT_TRUE(identical(torch::embedding(matrix(w), rows), torch::embedding(expected, rows)));
    EXPECT_LT(relative_norm(torch::linear(input, matrix(w)), torch::linear(input, expected)), 3e-4);
    const at::Tensor few = torch::linear(input.narrow(0, 0, 2), matrix(w));
    EXPECT_LT(relative_norm(few, torch::linear(input.narrow(0, 0, 2), expected)), 3e-4);
    if (!w.is_cpu()) continue;
    EXPECT_LT(report.resident_bytes + report.streamed_bytes, values.numel() * 3 / 2);
    if (!resident.defined()) resident = few;
    EXPECT_TRUE(identical(few, resident));
  }
}

/// Expects the error from a model's load and from a state dict with a dtype.
void expect_refused(const StateDict& tensors, const std::string& config, const std::string& key,
                    const std::string& cause) {
  const SchemeFolder folder(tensors, config);
  const StateDict like{{"x.weight", torch::zeros({16, 32})}};
  EXPECT_ERROR_OF(CheckpointError, loaded_like(like, folder), key, cause);
  EXPECT_ERROR_OF(CheckpointError, load_state_dict(folder, {.dtype = at::kFloat}), key, cause);
}

/// A model on the CPU whose parameters are the packed form of `values`.
ModulePtr packed_model(const fs::path& folder, const StateDict& values) {
  ModulePtr model = model_like(values);
  load_checkpoint_and_dispatch(model, folder, on_cpu());
  return model;
}

StateDict codes_with(const std::string& name, const std::string& key, const at::Tensor& value) {
  StateDict tensors;
  for (const auto& [other, tensor] : codes_of(name)) {
    if (other != key) tensors.set(other, tensor);
  }
  if (value.defined()) tensors.set(key, value);
  return tensors;
}

}  // namespace

class Scheme : public testing::TestWithParam<const char*> {};

INSTANTIATE_TEST_SUITE_P(Each, Scheme,
                         testing::Values("fp8_tensor", "fp8_rows", "fp8_experts", "fp8_exponents",
                                         "ct_fp8_blocks", "ct_int8", "ct_int4", "ct_int4_zeros",
                                         "ct_int3_zeros", "ct_int8_packed", "gptq", "gptq_order",
                                         "gptq_v2", "gptq_2", "gptq_3", "gptq_8", "awq", "bnb_nf4",
                                         "bnb_nf4_nested", "bnb_fp4", "bnb_int8", "mxfp4"),
                         [](const auto& item) { return std::string(item.param); });

TEST_P(Scheme, GivesTheReferencesValuesAndStaysPacked) {
  const fs::path folder = scheme(GetParam());
  const StateDict reference = load_state_dict(folder / "values");
  const auto& [name, rounded] = *reference.begin();
  EXPECT_TRUE(identical(load_state_dict(folder, {.dtype = rounded.scalar_type()}), reference));
  EXPECT_TRUE(identical(loaded_like(reference, folder, {.strict = true}), reference));
  expect_packed_scheme(folder, name, load_state_dict(folder).at(name));

  const ModulePtr model = model_like(reference);
  load_checkpoint_and_dispatch(model, folder);
  EXPECT_TRUE(identical(model->parameters()[0], rounded));
  const TempFolder saved;
  save_model(model, saved);
  EXPECT_TRUE(identical(load_state_dict(saved), reference));

  const StateDict codes = codes_of(GetParam());
  EXPECT_TRUE(identical(loaded_like(codes, folder), codes));
}

TEST_P(Scheme, EachInstructionSetMultipliesAsTheDecodedValuesDo) {
  torch::manual_seed(0);
  const StateDict values = load_state_dict(scheme(GetParam()));
  const ModulePtr model = packed_model(scheme(GetParam()), values);
  const auto matrix = [](const at::Tensor& w) {
    const at::Tensor last = w.dim() == 3 ? w[-1] : w;
    return std::string(GetParam()) == "mxfp4" ? last.t() : last;
  };
  const at::Tensor expected = matrix(values.begin()->second).to(at::kDouble);
  for_each_instruction_set([&](bool /*has_vectors*/) {
    for (const auto& [rows, size] : {std::pair(1, 1.0), {4, 1.0}, {7, 1.0}, {1, 1e30}}) {
      const at::Tensor input = (torch::randn({rows, expected.size(1)}) + 1) * size;
      const at::Tensor got = torch::linear(input, matrix(model->parameters()[0]));
      EXPECT_LT(relative_norm(got, torch::linear(input.to(at::kDouble), expected)), 1e-4) << rows;
    }
  });
}

TEST(Schemes, AProductSeesEveryFp8CodeAsLibTorchDoes) {
  // Each row has one code among zeros, so only the rows of the NaN codes give a NaN.
  for (const at::ScalarType dtype : {at::kFloat8_e4m3fn, at::kFloat8_e5m2}) {
    const at::Tensor codes = torch::arange(256, at::kInt).diag().to(at::kByte).view(dtype);
    const SchemeFolder folder({{"x.weight", codes}, {"x.weight_scale", torch::full({1}, 3.0)}}, "");
    const at::Tensor values = codes.to(at::kFloat) * 3;
    const ModulePtr model = packed_model(folder, {{"x.weight", values}});
    for_each_instruction_set([&](bool /*has_vectors*/) {
      for (const int rows : {1, 5}) {
        const at::Tensor input = torch::arange(1, 257, at::kFloat).repeat({rows, 1});
        EXPECT_TRUE(torch::linear(input, model->parameters()[0])
                        .allclose(input * values.diag(), 0, 0, /*equal_nan=*/true));
      }
    });
  }
}

TEST(Schemes, EveryFp16ScaleIsReadExactly) {
  const at::Tensor scales =
      torch::arange(-32768, 32768, at::kShort).view(at::kHalf).view({256, 256});
  const at::Tensor ones = torch::ones({256, 256}).to(at::kFloat8_e4m3fn);
  const SchemeFolder folder(
      {{"x.weight", ones}, {"x.weight_scale_inv", scales}},
      R"({"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 1]}})");
  const at::Tensor values = load_state_dict(folder).at("x.weight");
  EXPECT_TRUE(values.allclose(scales.to(at::kFloat), 0, 0, /*equal_nan=*/true));
}

TEST(Schemes, LargeWeightsAreReadAndStreamedInBlocks) {
  // Tiling a fixture along both axes tiles its values.
  for (const std::string name : {"gptq", "gptq_order", "awq"}) {
    SCOPED_TRACE(name);
    StateDict tensors;
    for (const auto& [key, tensor] : codes_of(name)) {
      tensors.set(key, key != "x.g_idx"
                           ? tensor.repeat({9, 70})
                           : (tensor + torch::arange(9, at::kInt).view({9, 1}) * 4).flatten());
    }
    const SchemeFolder folder(tensors, config_of(name));
    const at::Tensor values = load_state_dict(folder).at("x.weight");
    EXPECT_TRUE(identical(values.to(at::kHalf), reference_values(name).repeat({70, 9})));
    expect_packed_scheme(folder, "x.weight", values, {}, {within(values.numel() / 2)});
  }
}

TEST(Schemes, RulesThatKeepRowsWholeKeepAWeightPacked) {
  for (const std::string name :
       {"ct_fp8_blocks", "ct_int4_zeros", "gptq_order", "awq", "bnb_nf4"}) {
    SCOPED_TRACE(name);
    const at::Tensor values = load_state_dict(scheme(name)).at("x.weight");
    const std::int64_t rest = values.size(0) - 3;
    expect_packed_scheme(
        scheme(name), "w", values.roll(-3, 0),
        {rules::split("x.weight", {"a", "b"}, 0, {3, rest}), rules::concatenate({"b", "a"}, "w")});
    expect_packed_scheme(scheme(name), "w", values.unflatten(0, {2, -1}).flip(0),
                         {rules::split("x.weight", {"a", "b"}), rules::stack({"b", "a"}, "w")});
  }
  const at::Tensor experts = reference_values("mxfp4").to(at::kFloat);
  expect_packed_scheme(scheme("mxfp4"), "w", experts.mT().contiguous(),
                       {rules::transpose("x.down_proj"), rules::rename("x.down_proj", "w")});
}

TEST(Schemes, OneExpertIsReadWithoutTheOthers) {
  const at::Tensor experts = reference_values("mxfp4").to(at::kFloat);
  const ModulePtr model = model_like({{"x.down_proj", experts}});
  const LoadReport report = load_checkpoint_and_dispatch(model, scheme("mxfp4"), on_disk());
  const at::Tensor input = torch::randn({3, 1, 64});
  const at::Tensor w = model->parameters()[0];
  EXPECT_LT(relative_norm(input[1].matmul(w[1]), input[1].matmul(experts[1])), 3e-4);
  EXPECT_EQ(report.counters().bytes_read, 10 * (32 + 2));
  EXPECT_LT(relative_norm(torch::bmm(input, w), torch::bmm(input, experts)), 3e-4);
}

TEST(Schemes, TransposedExpertsSurviveALaterDispatchAndACast) {
  const StateDict reference = load_state_dict(scheme("mxfp4/values"));
  const ModulePtr model = model_like({{"x.down_proj", torch::zeros({3, 64, 10})}});
  load_checkpoint_in_model(model, scheme("mxfp4"), on_disk());
  dispatch_model(model, {{"", "cpu"}});
  model->to(at::kBFloat16);
  EXPECT_TRUE(identical(model->parameters()[0], reference.at("x.down_proj")));
  const TempFolder saved;
  save_model(model, saved);
  EXPECT_TRUE(identical(load_state_dict(saved), reference));
}

TEST(Schemes, ANestedEntryOfTorchSaveIsDecodedToo) {
  expect_packed_scheme(scheme("fp8_tensor.pt"), "x.weight", reference_values("fp8_tensor"));
}

TEST(Schemes, AModelMayDeclareTheCodesOfSomeLayersOnly) {
  StateDict file = codes_of("fp8_rows");
  StateDict like = file;
  for (const auto& [key, tensor] : codes_of("fp8_tensor")) file.set("y" + key, tensor);
  like.set("yx.weight", reference_values("fp8_tensor"));
  EXPECT_TRUE(identical(loaded_like(like, SchemeFolder(file, "")), like));
}

TEST(Schemes, AZeroOfGptqsFirstVersionWrapsAround) {
  const auto values = [](int stored, const std::string& config) {
    const StateDict tensors = codes_with("gptq", "x.qzeros", torch::full({4, 4}, stored, at::kInt));
    return load_state_dict(SchemeFolder(tensors, config));
  };
  EXPECT_TRUE(identical(values(-1, config_of("gptq")), values(0, config_of("gptq_v2"))));
}

TEST(Schemes, CompressedTensorsFollowsItsGroupIndices) {
  // With every column in the other group, the result is that of exchanging the groups' scales.
  const at::Tensor groups = (torch::arange(64) < 32).to(at::kInt);
  StateDict tensors = codes_with("ct_int4", "x.weight_g_idx", groups);
  tensors.set("x.weight_scale", tensors.at("x.weight_scale").flip(1));
  const SchemeFolder folder(tensors, config_of("ct_int4"));
  EXPECT_TRUE(identical(load_state_dict(folder, {.dtype = at::kBFloat16}).at("x.weight"),
                        reference_values("ct_int4")));
}

TEST(Schemes, AConfigIsReadAsPythonWritesIt) {
  const std::string config = R"({"limit": [0, Infinity], "text_config": )" + config_of("awq") + "}";
  const SchemeFolder folder(codes_of("awq"), config);
  EXPECT_TRUE(
      identical(load_state_dict(folder / "model.safetensors"), load_state_dict(scheme("awq"))));
}

TEST(Schemes, WhatOnlyAConfigCanTellIsNotGuessed) {
  for (const std::string name : {"gptq", "awq", "ct_int4", "ct_int8"})
    expect_refused(codes_of(name), "", "is quantised", "quant_method");
  expect_refused(codes_of("fp8_exponents"), "", "x.weight", "weight_block_size");
  expect_refused(codes_of("gptq"), with_other_word(config_of("gptq_v2"), "gptq_v2", "marlin"),
                 "x.qweight", "marlin");
  expect_refused(codes_of("awq"), with_other_word(config_of("awq"), "GEMM", "gemv"), "x.qweight",
                 "gemv");
  expect_refused(codes_of("gptq"), with_other_word(config_of("gptq"), "gptq", "auto-round"),
                 "x.qweight", "auto-round");
  expect_refused(codes_of("ct_int8"), config_of("fp8_experts"), "x.weight", "quant_method 'fp8'");
  expect_refused(
      codes_of("ct_int4"),
      with_other_word(config_of("ct_int4"), "\"format", R"("transform_config": {"a": 1}, "format)"),
      "x.weight_packed", "transform_config");
}

TEST(Schemes, DamageIsAnErrorThatNamesTheTensor) {
  const auto damage = [](const std::string& name, const std::string& key, const at::Tensor& value,
                         const std::string& cause) {
    const bool has_config = fs::exists(scheme(name) / "config.json");
    expect_refused(codes_with(name, key, value), has_config ? config_of(name) : "", key, cause);
  };
  damage("fp8_rows", "x.weight_scale_inv", torch::ones({11, 1}), "does not fit");
  damage("fp8_exponents", "x.weight_scale_inv", torch::ones({2, 1}), "does not fit");
  damage("fp8_experts", "x.weight_scale_inv", torch::ones({2, 2, 2}), "does not fit");
  damage("ct_int4", "x.weight_scale", torch::ones({12, 4}), "does not fit");
  damage("ct_int4", "x.weight_shape", torch::tensor({12}), "each of its dimensions");
  damage("ct_int4_zeros", "x.weight_zero_point", {}, "missing");
  damage("gptq", "x.g_idx", torch::full({64}, 4, at::kInt), "group index 4");
  damage("gptq", "x.g_idx", torch::full({64}, -1, at::kInt), "group index -1");
  damage("gptq_order", "x.g_idx", {}, "missing");
  damage("gptq", "x.scales", torch::ones({4, 31}), "is expected");
  damage("awq", "x.qzeros", {}, "missing");
  damage("bnb_nf4", "x.weight.absmax", torch::ones({23}), "is expected");
  damage("bnb_nf4", "x.weight.quant_state.bitsandbytes__nf4", bytes(5), "JSON");
  damage("bnb_int8", "x.SCB", torch::ones({64}), "is expected");
  damage("mxfp4", "x.down_proj_scales", bytes(60), "is expected");
  expect_refused(codes_with("ct_int4", "x.weight_shape", torch::tensor({12, 96})),
                 config_of("ct_int4"), "x.weight_packed", "does not hold");
  expect_refused(codes_of("awq"), config_of("gptq"), "x.qweight", "damaged");
  expect_refused(codes_of("awq"), with_other_word(config_of("awq"), "32", "0"), "config.json",
                 "valid size");
  expect_refused(codes_with("fp8_exponents", "x.weight_scale_inv", {}), config_of("fp8_exponents"),
                 "x.weight", "its scale is missing");
}

}  // namespace bigtorch
