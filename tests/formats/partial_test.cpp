#include <torch/script.h>

#include "formats/traps.h"

namespace bigtorch {
namespace {

torch::jit::Module script_with_weight(double value) {
  torch::jit::Module module("Scaled");
  module.register_attribute("training", c10::BoolType::get(), false);
  module.register_parameter("weight", torch::full({2}, value), /*is_buffer=*/false);
  module.register_parameter("bias", torch::full({2}, value), /*is_buffer=*/false);
  module.define("def forward(self, x):\n  return x * self.weight + self.bias\n");
  return module;
}

}  // namespace

TEST(Partial, OneShardDoesNotPassForTheCheckpoint) {
  const std::string shard = "model-00001-of-00003.safetensors";
  EXPECT_ERROR(Checkpoint(fixture("tiny_llama") / shard), "only a part", "safetensors.index.json");
  EXPECT_ERROR(Checkpoint(fixture("model_for_test/sharded/checkpoint_part1.bin")), "only a part",
               "weight_map.index.json");
  const TempFolder folder;
  fs::copy(fixture("tiny_llama") / shard, folder);
  EXPECT_ERROR(load_state_dict(folder / shard), "2 of its 3 shards");
  EXPECT_ERROR(loaded_linear(folder, {.allow_missing = {"*"}}), "2 of its 3 shards");
  folder.write("model.safetensors.index.json", R"({"weight_map": {"x": ")" + shard + "\"}}");
  EXPECT_ERROR(Checkpoint(folder), "2 of its 3 shards");
}

TEST(Partial, ANameWithNumbersIsNotAlwaysAShard) {
  const TempFolder folder;
  for (const char* name : {"fold-2-of-5.pt", "model-00001-of-00001.bin", "consolidated.00.pth"}) {
    fs::copy(fixture("sample/zip_2.pt"), folder / name);
    EXPECT_TRUE(identical(load_state_dict(folder / name), sample())) << name;
  }
  fs::copy(fixture("sample/zip_2.pt"), folder / "consolidated.01.pth");
  EXPECT_ERROR(Checkpoint(folder / "consolidated.00.pth"), "other ranks");
}

TEST(Partial, AVariantsIndexIsFound) {
  const TempFolder folder;
  folder.save(linear_weights(), {.max_shard_size = 1});
  fs::rename(folder / "model.safetensors.index.json", folder / "model.safetensors.index.fp16.json");
  EXPECT_TRUE(identical(load_state_dict(folder), linear_weights()));
}

TEST(Partial, AShardOfTheStandardNameDoesNotHideItsIndex) {
  const TempFolder folder;
  const StateDict weights = linear_weights();
  fs::rename(folder.save({{"0.bias", weights.at("0.bias")}}) / "model.safetensors",
             folder / "more");
  folder.save({{"0.weight", weights.at("0.weight")}});
  folder.write("model.safetensors.index.json",
               R"({"weight_map": {"0.weight": "model.safetensors", "0.bias": "more"}})");
  EXPECT_TRUE(identical(load_state_dict(folder), weights));
}

TEST(Partial, WeightsInObjectsAndNumpyArraysAreRead) {
  int files = 0;
  for (const auto& file : fs::directory_iterator(trap("hidden"))) {
    EXPECT_TRUE(identical(load_state_dict(file.path()), linear_weights())) << file.path();
    LoadOptions options{.strict = true};
    EXPECT_TRUE(identical(loaded_linear(file.path(), options), linear_weights())) << file.path();
    ++files;
  }
  EXPECT_EQ(files, 11);
  EXPECT_TRUE(identical(load_state_dict(trap("queue.pt")),
                        {{"recent.0", torch::ones({1})}, {"recent.1", torch::zeros({1})}}));
}

TEST(Partial, ATensorThatTheIndexOmitsStillLoads) {
  const TempFolder folder;
  fs::rename(folder.save(linear_weights()) / "model.safetensors", folder / "a");
  const fs::path index = folder.write("w.index.json", R"({"weight_map": {"0.weight": "a"}})");
  EXPECT_TRUE(identical(load_state_dict(index), linear_weights()));

  fs::copy(folder / "a", folder / "b");
  folder.write("w.index.json", R"({"weight_map": {"0.weight": "a", "tied": "b"}})");
  EXPECT_ERROR(loaded_linear(index), "several shards", "'0.bias'");
}

TEST(Partial, ANameThatNoShardHasMattersOnlyIfTheModelNeedsIt) {
  const TempFolder folder;
  fs::rename(folder.save(linear_weights()) / "model.safetensors", folder / "a");
  const fs::path index =
      folder.write("w.index.json", R"({"0.weight": "a", "0.bias": "a", "head": "a"})");
  EXPECT_TRUE(identical(loaded_linear(index), linear_weights()));
  EXPECT_ERROR(loaded_like({{"head", torch::ones({1})}}, index), "lacks", "head");
}

TEST(Partial, ALoadThatFillsNothingIsAnError) {
  const TempFolder folder;
  folder.save({{"other", torch::ones({1})}});
  EXPECT_ERROR(loaded_linear(folder, {.allow_missing = {"*"}}), "fills none", "other");
  EXPECT_ERROR(loaded_like({}, folder), "fills none", "has registered none");
}

TEST(Partial, AFrozenScriptDoesNotKeepItsOldWeightsSilently) {
  const TempFolder folder;
  save_model(script_with_weight(7), folder);
  for (const Names& preserved : {Names{}, Names{"bias"}}) {
    const torch::jit::Module frozen = torch::jit::freeze(script_with_weight(1), preserved);
    EXPECT_ERROR(load_checkpoint_and_dispatch(frozen, folder), "frozen TorchScript", "weight");
  }
}

}  // namespace bigtorch
