#include "formats/traps.h"

namespace bigtorch {

TEST(NestedEntries, TwoThatFitTheModelAreRefused) {
  EXPECT_ERROR(loaded_linear(trap("two_fit/upscaler.pt")), "teacher, upscaler", "'key'");
  EXPECT_ERROR(loaded_linear(trap("two_fit/model_and_upscaler.pt")), "model, upscaler");
  EXPECT_ERROR(loaded_linear(trap("two_fit/flat_and_ema.pt")), "(the top level), ema");
  EXPECT_ERROR(loaded_linear(trap("two_fit/wrapped_and_ema.pt")), "ema, model");
}

TEST(NestedEntries, AKeyOrARuleSettlesTheChoice) {
  const fs::path file = trap("two_fit/upscaler.pt");
  EXPECT_TRUE(identical(loaded_linear(file, {.key = "upscaler"}), linear_weights()));
  EXPECT_TRUE(identical(loaded_linear(file, {.rules = {rules::rename("upscaler.*", "*")}}),
                        linear_weights()));
  EXPECT_TRUE(
      identical(loaded_linear(trap("two_fit/flat_and_ema.pt"), {.key = ""}), linear_weights()));
}

TEST(NestedEntries, TheOneThatFitsIsTakenWhateverItsName) {
  for (const char* name :
       {"upscaler", "flat", "ema", "saved_twice", "sparse_beside", "meta_beside"}) {
    EXPECT_TRUE(
        identical(loaded_linear(trap(c10::str("one_fits/", name, ".pt"))), linear_weights()))
        << name;
  }
}

TEST(NestedEntries, EntriesMayBeTheModelsOwnChildren) {
  StateDict upscaler;
  StateDict refiner;
  for (const auto& [name, tensor] : linear_weights()) {
    upscaler.set("upscaler." + name, tensor);
    refiner.set("refiner." + name, tensor);
  }
  const fs::path file = trap("two_fit/upscaler.pt");
  EXPECT_TRUE(identical(loaded_like(upscaler, file), upscaler));
  EXPECT_ERROR(loaded_like(refiner, file), "does not fit the model");
}

TEST(NestedEntries, TheStateOfATrainingIsNoSetOfWeights) {
  for (const char* name : {"losses", "metrics", "adam_G", "numpy_rng", "args", "best_loss",
                           "hyper_parameters", "random_states"}) {
    const fs::path file = trap(c10::str("beside/", name, ".pt"));
    EXPECT_TRUE(identical(loaded_linear(file, {.strict = true}), linear_weights())) << name;
    EXPECT_TRUE(identical(load_state_dict(file), linear_weights())) << name;
  }
}

TEST(NestedEntries, WithoutAModelNoWeightsAreDropped) {
  for (const char* name : {"upscaler", "flat_and_ema", "model_and_upscaler"})
    EXPECT_EQ(load_state_dict(trap(c10::str("two_fit/", name, ".pt"))).size(), 4U) << name;
}

TEST(NestedEntries, AnUnreadableTensorIsAnErrorOnlyIfItIsNeeded) {
  EXPECT_ERROR(loaded_like({{"adjacency", torch::eye(2)}}, trap("one_fits/sparse_beside.pt"),
                           {.allow_missing = {"*"}}),
               "'adjacency'", "is a sparse");
}

}  // namespace bigtorch
