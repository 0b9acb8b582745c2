#include "formats/traps.h"

namespace bigtorch {

TEST(LeftOut, ACheckpointSaysWhatItDoesNotList) {
  for (const std::string name : {"losses", "metrics", "adam_G", "numpy_rng", "args", "best_loss"})
    EXPECT_EQ(Checkpoint(trap("beside/" + name + ".pt")).left_out(), Names{name});
  EXPECT_EQ(Checkpoint(trap("beside/adam_G.pt")).key(), "generator");
  EXPECT_EQ(Checkpoint(trap("beside/adam_G.pt"), {.key = ""}).left_out(), Names{});
  EXPECT_EQ(Checkpoint(trap("unregistered.pt")).left_out(), Names{"0.gain"});
}

TEST(LeftOut, SoDoesALoadsReport) {
  const LoadReport report =
      load_checkpoint_in_model(model_like(linear_weights()), trap("one_fits/ema.pt"));
  EXPECT_EQ(report.key, "ema");
  EXPECT_EQ(report.left_out, Names{"model"});
}

TEST(LeftOut, OneShardOpensOnRequest) {
  const TempFolder folder;
  folder.save(linear_weights(), {.max_shard_size = 1});
  const fs::path shard = folder / "model-00001-of-00002.safetensors";
  const StateDict first{{"0.weight", linear_weights().at("0.weight")}};
  EXPECT_TRUE(identical(load_state_dict(shard, {.allow_partial = true}), first));
  EXPECT_EQ(Checkpoint(shard, {.allow_partial = true}).left_out(),
            Names{"the other shards that model.safetensors.index.json lists"});
  EXPECT_TRUE(identical(loaded_like(first, shard), first));
  EXPECT_ERROR(loaded_linear(shard), "a part, without the other shards", "0.bias");
}

}  // namespace bigtorch
