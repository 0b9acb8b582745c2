#include "formats/traps.h"

namespace bigtorch {
namespace {

struct ReparametrisedFile {
  std::string name;
  std::string scheme;
  /// The key that has the weight's shape, and not its values.
  std::string lookalike;

  [[nodiscard]] fs::path path() const { return trap("reparametrised/" + name + ".safetensors"); }
};

/// The files whose weight is not computed.
std::vector<ReparametrisedFile> reparametrised_files() {
  return {{"spectral_norm", "spectral_norm", "0.weight_orig"},
          {"parametrized_spectral_norm", "spectral_norm", "0.parametrizations.weight.original"}};
}

}  // namespace

TEST(Reparametrised, TheErrorNamesTheSchemeAndAdvisesNoRename) {
  for (const auto& file : reparametrised_files()) {
    EXPECT_ERROR(loaded_linear(file.path()), "'0.weight' is reparametrised (" + file.scheme);
    EXPECT_FALSE(throws([&] { loaded_linear(file.path()); }, {"rename"})) << file.name;
    EXPECT_ERROR(loaded_linear(file.path(), {.allow_missing = {"*"}}), "is reparametrised");
  }
}

TEST(Reparametrised, ARenameDoesNotMakeAPartPassForTheWeight) {
  for (const auto& file : reparametrised_files()) {
    EXPECT_ERROR(loaded_linear(file.path(), {.rules = {rules::rename(file.lookalike, "0.weight")}}),
                 "is reparametrised (" + file.scheme);
  }
}

TEST(Reparametrised, AModelThatDeclaresThePartsGetsThem) {
  for (const auto& file : fs::directory_iterator(trap("reparametrised"))) {
    const StateDict parts = load_state_dict(file.path(), {.dtype = at::kFloat});
    EXPECT_TRUE(identical(loaded_like(parts, file.path()), parts)) << file.path();
  }
}

TEST(Reparametrised, EitherSpellingOfWeightNormFillsTheOther) {
  const at::Tensor length = torch::rand({2, 1});
  const at::Tensor direction = torch::rand({2, 3});
  const auto spelled = [&](const std::string& layer, bool is_old) {
    const std::string list = layer + "parametrizations.weight.original";
    return StateDict{{is_old ? layer + "weight_g" : list + "0", length},
                     {is_old ? layer + "weight_v" : list + "1", direction}};
  };
  for (const bool is_old : {true, false}) {
    for (const auto& [in_model, in_file] : {std::pair{"", ""}, {"conv.", "base.conv."}}) {
      const TempFolder folder;
      const StateDict model = spelled(in_model, !is_old);
      folder.save(spelled(in_file, is_old));
      EXPECT_TRUE(identical(loaded_like(model, folder, {.strict = true}), model));
    }
  }
}

TEST(Reparametrised, APlainModelGetsTheWeightThatPythonComputes) {
  const StateDict expected = load_state_dict(trap("computed/expected.safetensors"));
  for (const std::string name :
       {"rows", "last", "whole", "parametrized", "parametrized_middle", "pruned"}) {
    for (LoadOptions options : {LoadOptions(), on_disk()}) {
      options.strict = true;
      const nn::Conv1d layer(3, 3, 3);
      load_checkpoint_and_dispatch(group({{"0", layer}}), trap("computed/" + name + ".pt"),
                                   options);
      EXPECT_TRUE(close(layer->weight * 1, expected[name + ".weight"], 1e-6)) << name;
      EXPECT_TRUE(identical(layer->bias * 1, expected[name + ".bias"])) << name;
    }
  }
}

TEST(Reparametrised, ALargeWeightIsComputedInPartsAndPassesThroughRules) {
  const at::Tensor direction = torch::randn({300, 20, 10});
  for (const int dim : {0, 1, 2}) {
    const at::Tensor length = torch::rand_like(torch::norm_except_dim(direction, 2, dim));
    const at::Tensor weight = torch::_weight_norm(direction, length, dim);
    const StateDict halves{{"a", weight.slice(0, 0, 150)}, {"b", weight.slice(0, 150)}};
    const TempFolder folder;
    folder.save({{"weight_v", direction}, {"weight_g", length}});
    const StateDict loaded =
        loaded_like(halves, folder, {.rules = {rules::split("weight", {"a", "b"})}});
    for (const auto& [name, half] : halves) EXPECT_TRUE(close(loaded[name], half)) << dim;
  }
}

TEST(Reparametrised, WhatOnlyLooksLikeWeightNormIsNotComputed) {
  const at::Tensor square = torch::rand({2, 2});
  const std::string list = "parametrizations.weight.original";
  const TempFolder folder;
  for (const StateDict& file :
       {StateDict{{list + "0", square}, {list + "1", square}},
        StateDict{{list + "0", torch::rand({2, 1})}, {list + "1", square}, {list + "2", square}}})
    EXPECT_ERROR(loaded_like({{"weight", square}}, folder.save(file)), "is reparametrised");
}

}  // namespace bigtorch
