// Exported programs give what their eager models gave in Python.

#include <torch/library.h>

#include <thread>

#include "exported/programs.h"
#include "support/devices.h"

namespace {

/// For each call of fixtures::scale on this thread, its result and how many earlier ones were
/// alive.
thread_local std::vector<bigtorch::detail::WeakStorage> scaled_results;
thread_local std::vector<std::int64_t> live_results;

at::Tensor scale_and_count(const at::Tensor& x, double factor) {
  live_results.push_back(
      std::ranges::count_if(scaled_results, [](const auto& result) { return !result.expired(); }));
  at::Tensor result = x * factor;
  scaled_results.push_back(result.storage().getWeakStorageImpl());
  return result;
}

}  // namespace

TORCH_LIBRARY(fixtures, library) {
  library.def("scale(Tensor x, float factor) -> Tensor", scale_and_count);
  library.def("add_into(Tensor(a!) target, Tensor x) -> ()",
              [](const at::Tensor& target, const at::Tensor& x) { target.add_(x); });
}

namespace bigtorch {
namespace {

const LoadOptions& all_on_disk() {
  static const LoadOptions options{.device_map = {{"", "disk"}}, .min_window = "1MiB"};
  return options;
}

TEST(Exported, GivesPythonsResultsWhenResidentAndWhenStreamed) {
  for (const std::string name :
       {"language", "language_decomposed", "language_2_11", "shapes", "shapes_decomposed",
        "guarded", "guarded_strict", "nested", "mutates", "mutates_decomposed", "control",
        "control_decomposed", "layouts", "layouts_decomposed", "training", "training_decomposed",
        "inverts_decomposed"}) {
    SCOPED_TRACE(name);
    const auto calls = recorded_calls(name.substr(0, name.find("_decomposed")));
    for (const LoadOptions& options : {LoadOptions(), all_on_disk()}) {
      EXPECT_NO_THROW({
        const ExportedModule model = loaded_program(name, options);
        for (const RecordedCall& call : calls) expect_as_recorded(model, call);
      });
    }
  }
}

TEST(Exported, FreesEachValueAfterItsLastUse) {
  live_results.clear();
  ExportedModule(program_file("chain")).forward({torch::ones(2)});
  EXPECT_EQ(live_results, (std::vector<std::int64_t>{0, 1, 1, 1, 1}));
}

TEST(Exported, AProgramFromAGpuRunsOnTheCpu) {
  expect_as_recorded(loaded_program("language_from_gpu", {.device_map = {{"", "cpu"}}}),
                     recorded_calls("language")[0]);
}

TEST(Exported, AutocastCoversItsRegionOnly) {
  const ExportedModule model = loaded_program("autocast", {.device_map = {{"", "cpu"}}});
  expect_as_recorded(model, recorded_calls("autocast")[0], 1e-2);
  EXPECT_FALSE(at::autocast::is_autocast_enabled(at::kCPU));
}

TEST(Exported, HasPythonsNamesClassesAndTiesInTheOrderOfUse) {
  const ExportedModule model(program_file("language"));
  EXPECT_EQ(model.named_children().keys(), (Names{"embed", "norm", "mix", "head"}));
  EXPECT_EQ(model.named_children()["embed"]->name(), "Embedding");
  EXPECT_EQ(model.named_buffers().keys(), Names{"kinds"});
  EXPECT_EQ(find_tied_parameters(model), (TiedGroups{{"embed.weight", "head.weight"}}));
  for (const at::Tensor& parameter : model.parameters()) EXPECT_TRUE(parameter.is_meta());
  EXPECT_EQ(find_tied_parameters(ExportedModule(program_file("meta"))),
            (TiedGroups{{"0.weight", "1.weight"}}));

  const ExportedModule nested(program_file("nested"));
  Names inputs;
  for (const ExportedInput& input : nested.inputs()) inputs.push_back(input.name);
  EXPECT_EQ(inputs, (Names{"pair.low", "pair.high", "items.0", "items.1.b", "extra"}));
  EXPECT_EQ(nested.output_names(),
            (Names{"pair.low", "pair.high", "sorted.0", "sorted.1", "half"}));
}

TEST(Exported, MethodsShareOneLoadFromACheckpointAndSaveAsAnyModule) {
  const fs::path weights = fixture("exported/language_weights.safetensors");
  const RecordedCall call = recorded_calls("language")[0];
  const auto model = init_empty_weights(
      [] { return std::make_shared<ExportedModule>(program_file("language_graph")); });
  EXPECT_EQ(model->methods(), (Names{"forward", "embed"}));
  load_checkpoint_and_dispatch(model, weights, all_on_disk());
  expect_as_recorded(*model, call);
  EXPECT_TRUE(identical(model->call("embed", {call.inputs["ids"]})[0],
                        load_state_dict(weights)["embed.weight"].index({call.inputs["ids"]})));

  const TempFolder saved;
  save_model(model, saved.path);
  const ExportedModule again(program_file("language"));
  load_checkpoint_in_model(again, saved.path);
  expect_as_recorded(again, call);
}

TEST(Exported, ACheckpointMayLackWhatNoMethodReads) {
  StateDict weights;
  for (const auto& [name, tensor] : load_state_dict(program_file("unread"))) {
    if (name != "spare") weights.set(name, tensor);
  }
  const ExportedModule model(program_file("unread"));
  const TempFolder folder;
  EXPECT_ERROR(
      load_checkpoint_in_model(model, folder.save({{"linear.bias", weights["linear.bias"]}})),
      "tensors: linear.weight.");
  EXPECT_EQ(load_checkpoint_and_dispatch(model, folder.save(weights)).missing_keys, Names{"spare"});
  expect_as_recorded(model, recorded_calls("unread")[0]);
  expect_as_recorded(*model.clone()->as<ExportedModule>(), recorded_calls("unread")[0]);
}

TEST(Exported, TakesIntegersInAnyDtypeIfNoValueChanges) {
  const ExportedModule model = loaded_program("unread");
  RecordedCall call = recorded_calls("unread")[0];
  const at::Tensor mask = call.inputs["mask"];
  for (const at::ScalarType dtype : {at::kBool, at::kByte, at::kLong}) {
    call.inputs.set("mask", mask.to(dtype));
    expect_as_recorded(model, call);
  }
  call.inputs.set("mask", mask.to(at::kLong) * (std::int64_t{1} << 40));
  EXPECT_ERROR(model.call_named(call.inputs), "'mask'", "int32, which cannot hold its values");
  call.inputs.set("mask", mask.to(at::kFloat));
  EXPECT_ERROR(model.call_named(call.inputs), "'mask' has the dtype float32");
}

TEST(Exported, ACloneIsAllInMemoryWithTheSameTiesAndItsOwnState) {
  for (const LoadOptions& options : {LoadOptions(), all_on_disk()}) {
    const auto copy = loaded_program("language", options).clone();
    EXPECT_EQ(find_tied_parameters(copy), (TiedGroups{{"embed.weight", "head.weight"}}));
    for (const at::Tensor& weight : copy->parameters()) EXPECT_NE(weight.data_ptr(), nullptr);
    expect_as_recorded(*copy->as<ExportedModule>(), recorded_calls("language")[0]);
    EXPECT_EQ(load_checkpoint_and_dispatch(copy, program_file("language")).kept_buffers,
              Names{"kinds"});
  }
  struct Holder : torch::nn::Cloneable<Holder> {
    void reset() override {
      inner = register_module("inner", std::make_shared<ExportedModule>(program_file("mutates")));
    }
    std::shared_ptr<ExportedModule> inner;
  };
  Holder original;
  original.reset();
  load_checkpoint_and_dispatch(original.inner, program_file("mutates"));
  const auto copy = original.clone();
  for (const RecordedCall& call : recorded_calls("mutates")) {
    expect_as_recorded(*original.inner, call);
    expect_as_recorded(*copy->as<Holder>()->inner, call);
  }
}

TEST(Exported, TwoModelsInOneArchiveKeepTheirOwnWeights) {
  const ExportedModule model = loaded_program("two_models");
  const StateDict weights = load_state_dict(program_file("two_models"));
  ASSERT_FALSE(weights["one.bias"].equal(weights["two.bias"]));
  for (const std::string name : {"one", "two"})
    EXPECT_TRUE(close(model.call(name, {torch::zeros(2)})[0], weights[name + ".bias"]));
  const ExportedModule offsets(program_file("two_offsets"));
  for (const int value : {3, 4})
    EXPECT_EQ(offsets.call(std::to_string(value), {torch::zeros(2)})[0][0].item<float>(), value);
}

TEST(Exported, InputsMayLieInMemoryInAnyWay) {
  const auto turned = [](const at::Tensor& t) {
    return torch::stack({t.transpose(0, 1), t.transpose(0, 1)})[1].transpose(0, 1);
  };
  const RecordedCall call = recorded_calls("layouts")[0];
  for (const char* name : {"layouts", "layouts_decomposed"}) {
    const auto outputs =
        loaded_program(name).forward({turned(call.inputs["image"]), turned(call.inputs["x"])});
    EXPECT_TRUE(close(outputs[0], call.outputs["output.0"]));
    EXPECT_TRUE(close(outputs[1], call.outputs["output.1"]));
  }
}

TEST(Exported, RunsInOtherDtypesThanItWasExportedIn) {
  // The weights are exact in bf16. The positions are not, so angles in bf16 would be far off.
  const RecordedCall call = recorded_calls("language")[2];
  LoadOptions streamed = all_on_disk();
  streamed.dtype = at::kBFloat16;
  for (const LoadOptions& options : {LoadOptions{.dtype = at::kHalf}, streamed})
    expect_as_recorded(loaded_program("language", options), call, 0.03);
  expect_as_recorded(loaded_program("language", {.quantize = "q8_0"}), call, 0.03);
  expect_as_recorded(loaded_program("language_bf16", {.dtype = at::kFloat}), call);
  expect_as_recorded(loaded_program("language_bf16", {.compute_dtype = at::kFloat}), call);
  for (const char* name : {"mutates", "mutates_decomposed"}) {
    const ExportedModule model = loaded_program(name, {.dtype = at::kHalf});
    for (const RecordedCall& each : recorded_calls("mutates"))
      expect_as_recorded(model, each, 0.01);
  }
}

TEST(Exported, ReadsOnlyTheExpertsThatHaveTokens) {
  for (const std::string form : {"grouped", "fallback", "indexed", "looped"}) {
    SCOPED_TRACE(form);
    const fs::path file = program_file("experts_" + form);
    const ExportedModule model(file);
    const LoadReport report = load_checkpoint_and_dispatch(model, file, all_on_disk());
    expect_as_recorded(model, recorded_calls("experts_" + form)[0],
                       form == "grouped" ? 0.02 : 1e-5);
    // The tokens all go to one expert of four.
    EXPECT_EQ(report.counters().bytes_read, report.streamed_bytes / 4);
  }
}

TEST(Exported, SeveralThreadsCallItAtOnce) {
  const ExportedModule model = loaded_program("language", all_on_disk());
  std::vector<std::jthread> threads;
  for (const RecordedCall& call : recorded_calls("language")) {
    threads.emplace_back([&model, call] {
      for (int i = 0; i < 10; ++i) expect_as_recorded(model, call);
    });
  }
}

TEST(Exported, AProgramFromTheCpuRunsAcrossAccelerators) {
  REQUIRE_ACCELERATORS(2);
  const ExportedModule model =
      loaded_program("language", {.device_map = {{"", 0}, {"norm", "cpu"}, {"mix", 1}}});
  const RecordedCall call = recorded_calls("language")[0];
  expect_as_recorded(model, call);
  EXPECT_EQ(model.forward({call.inputs["ids"]})[0].device(), gpu(0));
}

}  // namespace
}  // namespace bigtorch
