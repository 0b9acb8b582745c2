#include "formats/traps.h"

namespace bigtorch {
namespace {

at::Tensor fp8_codes(std::int64_t rows = 8) {
  return torch::full({rows, 8}, 192.0).to(at::kFloat8_e4m3fn);
}

at::Tensor small_scale() { return torch::full({1}, 0.01); }

/// The names that an fp8 weight's scale is known to have when it multiplies the codes.
const Names kScaleSpellings{"x.weight_scale", "x.weight_scale_inv", "x.scale",
                            "x.scale_weight", "x.weight.scale",     "x.scales",
                            "x.qscale_weight"};

StateDict float_layer() { return {{"x.weight", torch::zeros({8, 8})}}; }

/// The tensors of one layer "x" in each scheme that is unknown, or ambiguous without a config, with
/// the name that an error should give it.
std::vector<std::pair<std::string, StateDict>> quantised_layers() {
  const auto of = [](at::ScalarType dtype, at::IntArrayRef sizes) {
    return torch::ones(sizes).to(dtype);
  };
  const at::Tensor scale = small_scale();
  std::vector<std::pair<std::string, StateDict>> layers{
      {"int8", {{"x.weight", of(at::kChar, {8, 8})}, {"x.weight_scale", scale}}},
      {"bitsandbytes int8",
       {{"x.weight", of(at::kChar, {8, 8})},
        {"x.SCB", scale},
        {"x.weight_format", of(at::kByte, {})}}},
      {"bitsandbytes 4-bit", {{"x.weight", of(at::kByte, {32, 1})}, {"x.weight.absmax", scale}}},
      {"bitsandbytes 4-bit", {{"x.weight", of(at::kHalf, {16, 1})}, {"x.weight.absmax", scale}}},
      {"GPTQ or AWQ", {{"x.qweight", of(at::kInt, {1, 8})}, {"x.scales", scale}}},
      {"compressed-tensors",
       {{"x.weight_packed", of(at::kInt, {8, 1})}, {"x.weight_scale", scale}}},
      {"MXFP4", {{"x.up_blocks", of(at::kByte, {8, 4})}, {"x.up_scales", of(at::kByte, {8})}}},
      {"MLX", {{"x.weight", of(at::kUInt32, {8, 1})}, {"x.scales", scale}}},
      {"torchao", {{"x._weight_qdata", fp8_codes()}, {"x._weight_scale", scale}}},
      {"uint8", {{"x.weight", of(at::kByte, {8, 4})}, {"x.weight_scale", fp8_codes(1)}}}};
  for (const char* name :
       {"x.weight_scale_reciprocal", "x.Weight_Scale", "x.w_s", "scales.x.weight"})
    layers.push_back({"float8_e4m3fn", {{"x.weight", fp8_codes()}, {name, scale}}});
  for (const char* name : {"x.weight_scale_2", "x.pre_quant_scale", "x.zero_point"})
    layers.push_back({name, {{"x.weight", fp8_codes()}, {"x.weight_scale", scale}, {name, scale}}});
  return layers;
}

}  // namespace

TEST(Quantised, WhatCannotBeDecodedIsRefusedByName) {
  for (const auto& layer : quantised_layers()) {
    SCOPED_TRACE(testing::PrintToString(keys_of(layer.second)));
    const TempFolder folder;
    // The codes and the scale lie in different shards.
    folder.save(layer.second, {.max_shard_size = 1});
    EXPECT_ERROR(loaded_like(float_layer(), folder), "is quantised", layer.first);
    EXPECT_ERROR(loaded_like(float_layer(), folder, {.allow_missing = {"*"}}), "is quantised");
    EXPECT_ERROR(load_state_dict(folder, {.dtype = at::kFloat}), "is quantised", layer.first);
    EXPECT_ERROR(TempFolder().save(layer.second, {.dtype = at::kBFloat16}), "is quantised");
  }
}

TEST(Quantised, EachSpellingOfAnFp8ScaleMultiplies) {
  const StateDict values{{"x.weight", torch::full({8, 8}, 192.0) * small_scale()}};
  for (const std::string& name : kScaleSpellings) {
    const StateDict stored{{"x.weight", fp8_codes()}, {name, small_scale()}};
    const TempFolder folder;
    folder.save(stored, {.max_shard_size = 1});
    EXPECT_TRUE(identical(loaded_like(float_layer(), folder, {.strict = true}), values)) << name;
    EXPECT_TRUE(identical(load_state_dict(folder), values)) << name;
    EXPECT_TRUE(identical(loaded_like(stored, folder), stored)) << name;
    EXPECT_ERROR(load_state_dict(folder, {.dtype = at::kHalf, .keep_codes = true}), "is quantised");
  }
}

TEST(Quantised, NoRulePartsCodesFromTheirScale) {
  const TempFolder folder;
  folder.save({{"q.weight", fp8_codes(4)},
               {"k.weight", fp8_codes(4)},
               {"y.weight", fp8_codes()},
               {"q.weight_scale", small_scale()},
               {"k.weight_scale", small_scale()},
               {"y.weight_scale", small_scale()}});
  const std::vector<KeyRules> cases{
      {rules::concatenate({"q.weight", "k.weight"}, "x.weight")},
      {rules::rename("y.weight", "x.weight")},
      {rules::rename("y.*", "x.*"), rules::transpose("x.weight")},
      {rules::ignore("*_scale"), rules::rename("y.*", "x.*")},
      {rules::split("y.weight", {"a", "b"}), rules::concatenate({"b", "a"}, "x.weight")}};
  const LazyTensors codes = Checkpoint(folder, {.keep_codes = true}).tensors();
  for (const KeyRules& changes : cases) {
    EXPECT_TRUE(identical(loaded_like(float_layer(), folder, {.rules = changes}).at("x.weight"),
                          torch::full({8, 8}, 192.0) * small_scale()));
    const LazyTensors changed{{"x.weight", apply_rules(changes, codes).at("x.weight")}};
    EXPECT_ERROR(save_tensors(changed, TempFolder(), {.dtype = at::kFloat}), "is quantised");
    EXPECT_ERROR(save_tensors(changed, TempFolder()), "with no scale");
  }
  const TempFolder renamed;
  save_tensors(apply_rules({rules::rename("y.*", "x.*")}, codes), renamed);
  EXPECT_TRUE(
      identical(load_state_dict(renamed, {.keep_codes = true}).at("x.weight"), fp8_codes()));
}

TEST(Quantised, AModelThatDeclaresCodesAndScalesGetsThemRaw) {
  for (const auto& [scheme, tensors] : quantised_layers()) {
    StateDict file = tensors;
    file.set("x.input_scale", small_scale());
    const TempFolder folder;
    EXPECT_TRUE(identical(loaded_like(tensors, folder.save(file)), tensors)) << scheme;
    EXPECT_TRUE(identical(load_state_dict(folder), file)) << scheme;
  }
}

TEST(Quantised, AModelMustDeclareEveryScale) {
  const StateDict declared{{"x.weight", fp8_codes()}, {"x.weight_scale", small_scale()}};
  StateDict file = declared;
  file.set("x.weight_scale_2", small_scale());
  EXPECT_ERROR(loaded_like(declared, TempFolder().save(file)), "x.weight_scale_2");
  EXPECT_ERROR(save_model(model_like(declared), TempFolder(), {.dtype = at::kHalf}),
               "is quantised");
}

TEST(Quantised, PlainFp8StillLoadsAndConverts) {
  const TempFolder folder;
  folder.save({{"x.weight", fp8_codes()},
               {"x.bias", torch::ones({8})},
               {"x.input_scale", small_scale()},
               {"x.norm.scale", torch::ones({8})},
               {"logit_scale", small_scale()},
               {"attention.position_index", torch::zeros({2, 2}, at::kLong)},
               {"attention.scale", small_scale()}});
  const at::Tensor values = torch::full({8, 8}, 192.0);
  EXPECT_TRUE(identical(loaded_like(float_layer(), folder).at("x.weight"), values));
  EXPECT_TRUE(identical(load_state_dict(folder, {.dtype = at::kFloat}).at("x.weight"), values));
}

}  // namespace bigtorch
