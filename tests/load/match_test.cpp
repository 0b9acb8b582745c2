#include "support/models.h"

namespace bigtorch {
namespace {

StateDict trained() { return load_state_dict(fixture("model_for_test/pt_model.bin")); }

StateDict without(const StateDict& tensors, const std::set<std::string>& names) {
  StateDict rest;
  for (const auto& [name, tensor] : tensors) {
    if (!names.contains(name)) rest.set(name, tensor);
  }
  return rest;
}

StateDict prefixed(const std::string& prefix, StateDict others = {}) {
  for (const auto& [name, tensor] : trained()) others.set(prefix + name, tensor);
  return others;
}

LoadReport load_tensors(ModuleRef model, const StateDict& tensors,
                        const LoadOptions& options = {}) {
  return load_checkpoint_and_dispatch(model, TempFolder().save(tensors), options);
}

}  // namespace

TEST(Match, MissingParametersAreNamed) {
  const ModelForTest model;
  const StateDict before = get_state_dict_offloaded_model(model);
  const StateDict file = without(trained(), {"linear1.bias", "linear2.weight"});
  EXPECT_ERROR_OF(CheckpointError, load_tensors(model, file), "linear1.bias, linear2.weight",
                  "tie_parameters");
  EXPECT_TRUE(identical(state_dict(model), before));

  const LoadReport report = load_tensors(model, file, {.allow_missing = {"linear*"}});
  EXPECT_EQ(report.missing_keys, (Names{"linear1.bias", "linear2.weight"}));
  EXPECT_TRUE(identical(model->linear1->bias, before.at("linear1.bias")));
  EXPECT_TRUE(identical(model->linear2->bias, file.at("linear2.bias")));
}

TEST(Match, OnlyAComputedBufferMayBeMissing) {
  using Make = at::Tensor (*)();
  for (const bool empty : {true, false}) {
    const auto load = [&](Make buffer) {
      const auto make = [&] { return group({}, {{"w", torch::ones({1})}}, {{"b", buffer()}}); };
      return load_tensors(empty ? init_empty_weights(make) : make(), {{"w", torch::ones({1})}});
    };
    EXPECT_EQ(load([] { return torch::arange(64.0).div(9).exp(); }).kept_buffers, Names{"b"});
    EXPECT_EQ(load([] { return torch::ones({200, 200}).tril(); }).kept_buffers, Names{"b"});
    EXPECT_ERROR(load([] { return torch::zeros({8}); }), "tensors: b.");
    EXPECT_ERROR(load([] { return torch::ones({8}); }), "tensors: b.");
    EXPECT_ERROR(load([] { return torch::randn({32, 8}) * 0.1; }), "tensors: b.");
  }
  EXPECT_ERROR(load_tensors(empty_model_for_test(), without(trained(), {"batchnorm.running_var"})),
               "running_var");
  EXPECT_NO_THROW(
      load_tensors(empty_model_for_test(), without(trained(), {"batchnorm.num_batches_tracked"})));
}

TEST(Match, StatisticsFromAnEarlierLoadAreNoTable) {
  const ModelForTest model = empty_model_for_test();
  load_tensors(model, trained());
  EXPECT_ERROR(load_tensors(model, without(trained(), {"batchnorm.running_var"})), "running_var");
}

TEST(Match, OnePrefixChangeIsMadeAndReported) {
  for (const std::string prefix : {"module.", "_orig_mod.", "module._orig_mod.", "base."}) {
    ModelForTest model = empty_model_for_test();
    EXPECT_EQ(load_tensors(model, prefixed(prefix)).prefix_change,
              "removed the prefix '" + prefix + "'");
    EXPECT_TRUE(computes_as_python(model));
  }
  EXPECT_EQ(load_tensors(group({{"base", ModelForTest()}}), trained()).prefix_change,
            "added the prefix 'base.'");
}

TEST(Match, ADoubtfulPrefixIsOnlySuggested) {
  EXPECT_ERROR(load_tensors(ModelForTest(), prefixed("a.", prefixed("b."))), "several parts",
               "rename(\"a.*\"");
  EXPECT_ERROR(load_tensors(group({{"encoder", ModelForTest()}}), prefixed("decoder.")),
               R"(rename("decoder.*", "encoder.*"))");
  EXPECT_ERROR(load_tensors(ModelForTest(), without(prefixed("net."), {"net.linear2.bias"})),
               "'net.'", "5 of 6", "tensors: linear2.bias.");
}

TEST(Match, KeysOfAnotherSpellingAreShown) {
  EXPECT_ERROR(
      load_tensors(group({{"norm", nn::LayerNorm(nn::LayerNormOptions({1}))}}),
                   {{"bert.norm.gamma", torch::ones({1})}, {"bert.norm.beta", torch::ones({1})}}),
      "ends like bert.norm.gamma, bert.norm.beta", "norm.weight, norm.bias");
}

TEST(Match, TheAdviceIsWhatMakesTheFileLoad) {
  const ModulePtr model = group({{"a", nn::Linear(1, 1)},
                                 {"b", nn::Linear(1, 1)},
                                 {"norm", nn::LayerNorm(nn::LayerNormOptions({1}))}});
  StateDict file{{"bert.norm.gamma", torch::ones({1})}, {"bert.norm.beta", torch::ones({1})}};
  for (const auto& [name, tensor] : without(state_dict(model), {"norm.weight", "norm.bias"}))
    file.set("bert." + name, tensor);
  EXPECT_ERROR(load_tensors(model, file), "4 of 6", "tensors: norm.weight, norm.bias.",
               R"(try rules::rename("*.gamma", "*.weight"), rules::rename("*.beta", "*.bias").)");
  const KeyRule beta = rules::rename("*.beta", "*.bias");
  EXPECT_ERROR(load_tensors(model, file, {.rules = {rules::rename("*.gama", "*.weight"), beta}}),
               "'*.gama' matches no key");
  EXPECT_NO_THROW(
      load_tensors(model, file, {.rules = {rules::rename("*.gamma", "*.weight"), beta}}));
}

TEST(Match, AWrongShapeOrKindIsFoundAtLoadEvenOnDisk) {
  StateDict file = trained();
  file.set("linear2.weight", torch::zeros({4, 5}));
  file.set("linear1.bias", torch::zeros({4}, at::kChar));
  const ModelForTest model = empty_model_for_test();
  EXPECT_ERROR(load_tensors(model, file, on_disk()), "'linear2.weight' has shape [4, 5]", "[5, 4]",
               "'linear1.bias' is int8");
  EXPECT_TRUE(model->linear1->weight.is_meta());
}

TEST(Match, AnErrorLeadsWithShapesAndNamesAFewOfEachSide) {
  nn::Sequential model;
  for (int i = 0; i < 10; ++i) model->push_back(nn::Linear(2, 2));
  for (const std::string prefix : {"", "base."}) {
    StateDict file{{prefix + "extra.bias", torch::ones(1)}};
    for (int i = 0; i < 7; ++i) {
      file.set(c10::str(prefix, i, ".weight"), torch::ones({3, 3}));
      file.set(c10::str(prefix, i, ".bias"), torch::ones(3));
    }
    EXPECT_ERROR(load_tensors(model, file), "fit the model: '0.weight' has shape [3, 3]",
                 "model and 9 more.",
                 "tensors: 7.weight, 7.bias, 8.weight, 8.bias, 9.weight and 1 more.",
                 "no place for " + prefix + "extra.bias.");
  }
}

TEST(Match, EitherNameFillsATieAndTwoValuesAreAnError) {
  const at::Tensor value = torch::rand({2, 2});
  const auto load = [](const StateDict& file) {
    const at::Tensor tied = torch::zeros({2, 2});
    const ModulePtr model = group({}, {{"a", tied}, {"b", tied.detach()}});
    load_tensors(model, file, on_disk());
    return state_dict(model);
  };
  const StateDict both{{"a", value}, {"b", value}};
  for (const StateDict& file : {without(both, {"a"}), without(both, {"b"}), both})
    EXPECT_TRUE(identical(load(file), both));
  EXPECT_ERROR(load({{"a", value}, {"b", value + 1}}), "'a' and 'b'", "different values");
}

TEST(Match, UnexpectedKeysAreReportedOrRefused) {
  StateDict file = trained();
  file.set("foo", torch::rand({4, 5}));
  EXPECT_EQ(load_tensors(ModelForTest(), file).unused_keys, Names{"foo"});
  EXPECT_ERROR(load_tensors(ModelForTest(), file, {.strict = true}), "foo");
  EXPECT_NO_THROW(
      load_tensors(ModelForTest(), file, {.strict = true, .rules = {rules::ignore("f*")}}));
}

TEST(Match, AQuantisedWeightIsNotLoadedWithoutItsScale) {
  const StateDict file{{"w", torch::ones({2}).to(at::kFloat8_e4m3fn)},
                       {"w_scale", torch::ones({1})}};
  EXPECT_ERROR(load_tensors(group({}, {{"w", torch::ones({2})}}), file), "quantised", "w_scale");
}

TEST(Match, RulesWorkOnResidentAndStreamedWeights) {
  const auto parts = torch::rand({7, 300, 256}).unbind();
  const StateDict file{{"old.3.w", parts[0]}, {"conv", parts[1]}, {"q", parts[2]},
                       {"k", parts[3]},       {"e0", parts[4]},   {"e1", parts[5]},
                       {"fused", parts[6]},   {"junk", bytes(1)}};
  const StateDict expected{{"new3", parts[0]},
                           {"conv", parts[1].t()},
                           {"qk", torch::cat({parts[2], parts[3]}, 1)},
                           {"stack", torch::stack({parts[4], parts[5]})},
                           {"left", parts[6].slice(1, 0, 6)},
                           {"right", parts[6].slice(1, 6)}};
  for (LoadOptions options : {LoadOptions(), on_disk()}) {
    options.strict = true;
    options.rules = {rules::rename("old.*.w", "new*"),
                     rules::transpose("conv"),
                     rules::concatenate({"q", "k"}, "qk", 1),
                     rules::stack({"e0", "e1"}, "stack"),
                     rules::split("fused", {"left", "right"}, 1, {6, 250}),
                     rules::ignore("junk")};
    const ModulePtr model = group(
        {},
        recursively_apply([](const at::Tensor& t) { return torch::zeros(t.sizes()); }, expected));
    load_tensors(model, file, options);
    for (const auto& [name, tensor] : state_dict(model))
      EXPECT_TRUE(identical(tensor * 1, expected.at(name))) << name;
  }
}

TEST(Match, RulesKeepTheOrderAndSeeOnlyEarlierRulesResults) {
  const LazyTensor tensor(torch::ones({2}));
  const LazyTensors file{{"z", tensor}, {"a", tensor}, {"aa", tensor}, {"m", tensor}};
  const KeyRules changes{rules::rename("a*", "aa*"), rules::split("aa", {"y", "b"}),
                         rules::concatenate({"m", "z"}, "c")};
  EXPECT_EQ(keys_of(apply_rules(changes, file)), (Names{"y", "b", "aaa", "c"}));
}

// With each rule passing over every key, this would take many minutes.
TEST(Match, EachOfManyKeysMayHaveARuleOfItsOwn) {
  constexpr int kKeys = 10'000;
  const LazyTensor tensor(torch::ones({1}));
  LazyTensors file;
  KeyRules changes;
  for (int i = 0; i < kKeys; ++i) {
    const std::string number = std::to_string(i);
    file.set(c10::str("a", number, ".w", number), tensor);
    changes.push_back(i % 2 == 0 ? rules::rename("a" + number + ".*", "b.*")
                                 : rules::rename("a*.w" + number, "b.w*"));
  }
  const LazyTensors renamed = apply_rules(changes, file);
  ASSERT_EQ(renamed.size(), file.size());
  int number = 0;
  for (const auto& item : renamed) ASSERT_EQ(item.first, "b.w" + std::to_string(number++));
}

TEST(Match, ARuleThatCannotApplyNamesItsTensor) {
  const LazyTensors file{{"q", LazyTensor(torch::ones({3, 2}))},
                         {"k", LazyTensor(torch::ones({3, 4}))}};
  EXPECT_ERROR(apply_rules({rules::concatenate({"q", "v"}, "x")}, file), "'v' is missing");
  EXPECT_ERROR(apply_rules({rules::concatenate({"q", "k"}, "x")}, file), "'q'", "[3, 4]");
  EXPECT_ERROR(apply_rules({rules::split("q", {"a", "b"})}, file), "'q'", "length of 3");
  EXPECT_ERROR(apply_rules({rules::rename("q", "k")}, file), "two tensors");
}

}  // namespace bigtorch
