#include "generate/models.h"

#include "generate/model_files.h"
#include "simulator/simulator.h"
#include "support/devices.h"

namespace bigtorch {
namespace {

using LanguageModel = std::shared_ptr<generate::LanguageModel>;

LanguageModel empty_language_model(const fs::path& folder) {
  const generate::Config config = generate::open_model(folder).config;
  return init_empty_weights([&] { return generate::make_model(config); });
}

/// The logits after each token, from passes over five tokens, three more, and each of the rest.
at::Tensor logits_in_steps(const LanguageModel& model, const at::Tensor& tokens) {
  generate::Cache cache;
  std::vector<at::Tensor> logits;
  for (const at::Tensor& part : tokens.split_with_sizes({5, 3, 1, 1, 1, 1}, 1))
    logits.push_back(model->forward(part, cache, part.size(1)));
  return torch::cat(logits, 1).cpu();
}

testing::AssertionResult gives_expected_logits(const LanguageModel& model, const fs::path& folder) {
  const StateDict expected = load_state_dict(folder / "expected.safetensors");
  return close(logits_in_steps(model, expected.at("tokens")), expected.at("logits"), 1e-4);
}

/// The logits of each of 32 greedy steps.
at::Tensor greedy_logits(const fs::path& folder, const std::vector<std::int64_t>& prompt,
                         std::int64_t budget) {
  const LanguageModel model = empty_language_model(folder);
  EXPECT_EQ(load_checkpoint_and_dispatch(model, folder, within(budget)).streamed_bytes > 0,
            budget < compute_module_sizes(model).at(""));
  generate::Cache cache;
  std::vector<at::Tensor> logits{model->forward(torch::tensor(prompt).unsqueeze(0), cache, 1)};
  while (logits.size() < 32) logits.push_back(model->forward(logits.back().argmax(2), cache, 1));
  return torch::cat(logits).squeeze(1);
}

void check_hub_model(const std::string& id, const fs::path& folder) {
  const auto answers = nlohmann::json::parse(read_bytes(fixture("hub_answers.json")))[id];
  const generate::Tokenizer tokenizer = generate::open_model(folder).tokenizer();
  for (const auto& item : answers["texts"])
    EXPECT_EQ(nlohmann::json(tokenizer.encode(item[0])), item[1]) << item[0];

  const std::int64_t size = compute_module_sizes(empty_language_model(folder)).at("");
  const at::Tensor resident = greedy_logits(folder, answers["texts"][0][1], 2 * size);
  EXPECT_TRUE(identical(resident.argmax(1),
                        torch::tensor(answers["greedy"].get<std::vector<std::int64_t>>())));
  EXPECT_TRUE(identical(greedy_logits(folder, answers["texts"][0][1], size / 2), resident));
}

}  // namespace

TEST(Models, TinyOnesGiveTransformersLogits) {
  for (const char* name : {"tiny_gpt2", "tiny_llama", "tiny_llama3", "generate/llama3",
                           "generate/mistral", "generate/qwen2", "generate/qwen3"}) {
    const LanguageModel model = empty_language_model(fixture(name));
    load_checkpoint_and_dispatch(model, fixture(name), on_disk());
    EXPECT_TRUE(gives_expected_logits(model, fixture(name))) << name;
  }
}

TEST(Models, AGgufFileAloneGivesTheLogitsOfItsFolder) {
  for (const std::string name : {"llama3", "mistral", "qwen2", "qwen3", "smollm"}) {
    const fs::path path = fixture("generate/" + name + ".gguf");
    const LanguageModel model = empty_language_model(path);
    LoadOptions options = generate::open_model(path).options;
    options.strict = true;
    load_checkpoint_and_dispatch(model, path, options);
    EXPECT_TRUE(gives_expected_logits(model, fixture("generate/" + name))) << name;
  }
}

TEST(Models, ASlidingWindowKeepsTheCacheShort) {
  const fs::path folder = fixture("generate/mistral");
  const LanguageModel model = empty_language_model(folder);
  load_checkpoint_and_dispatch(model, folder);
  generate::Cache cache;
  const auto bytes_after = [&](int passes) {
    for (int i = 0; i < passes; ++i) model->forward(torch::arange(50).unsqueeze(0), cache, 1);
    return cache.bytes();
  };
  const std::int64_t early = bytes_after(4);
  EXPECT_EQ(bytes_after(12), early);
}

TEST(Models, Gpt2GivesTransformersTokens) {
  const fs::path folder = fs::path(BIGTORCH_SOURCE_DIR) / ".deps/gpt2";
  if (!fs::exists(folder / "model.safetensors")) GTEST_SKIP() << "./run demo downloads GPT-2";
  check_hub_model("openai-community/gpt2", folder);
}

TEST(Models, SmolLm2GivesTransformersTokens) {
  const std::string id = "HuggingFaceTB/SmolLM2-135M-Instruct";
  if (throws([&] { (void)Checkpoint(id); }, {"cache"}))
    GTEST_SKIP() << id << " is not in the Hugging Face cache";
  check_hub_model(id, resolve_model_path(id));
}

TEST(Device, LanguageModelsOverEveryGpuRamAndDisk) {
  REQUIRE_ACCELERATORS(1);
  for (const char* name : {"tiny_llama", "tiny_llama3", "tiny_gpt2"}) {
    const at::Tensor tokens = load_state_dict(fixture(name) / "expected.safetensors").at("tokens");
    const auto logits = [&](const LoadOptions& options) {
      const LanguageModel model = empty_language_model(fixture(name));
      const LoadReport report = load_checkpoint_and_dispatch(model, fixture(name), options);
      const torch::InferenceMode inference;
      return std::pair(logits_in_steps(model, tokens), report);
    };
    LoadOptions split{.max_memory = {{0, 11'000}, {"cpu", 5000}}};
    if (detail::accelerator_count() > 1) split.max_memory.set(1, 6000);
    const auto [actual, report] = logits(split);
    EXPECT_TRUE(identical(actual, logits({.device_map = {{"", 0}}}).first)) << name;
    EXPECT_TRUE(close(actual, logits({.device_map = {{"", "cpu"}}}).first, 1e-3)) << name;

    std::set<Placement> used;
    for (const auto& [module, device] : report.device_map) used.insert(device);
    EXPECT_EQ(used.size(), split.max_memory.size() + 1) << name;
    for (const auto& [device, budget] : split.max_memory)
      EXPECT_LE(report.counters().peak_bytes.at(device), budget);
  }
}

TEST(Simulated, LlamaTakesNoMoreThanEachDevicesBudget) {
  const auto& used = simulator::totals.device;
  const std::array before{used[0].now.load(), used[1].now.load()};
  const LanguageModel model = empty_language_model(fixture("tiny_llama"));
  load_checkpoint_and_dispatch(model, fixture("tiny_llama"),
                               {.max_memory = {{0, 11'000}, {1, 6000}, {"cpu", 5000}}});
  EXPECT_LE(used[0].now - before[0], 11'000);
  EXPECT_LE(used[1].now - before[1], 6000);
  EXPECT_GT(used[1].now - before[1], 3000);
}

TEST(Models, TheWeightsDecideTheComputeDtypeIfTheConfigNamesNone) {
  const TempFolder folder;
  folder.write("config.json", "{}");
  for (const at::ScalarType dtype : {at::kHalf, at::kBFloat16}) {
    folder.save({{"lm_head.weight", torch::ones({2, 2}, dtype)}});
    const generate::ModelFiles files = generate::open_model(folder);
    EXPECT_EQ(generate::is_faster_in_fp32(files, /*cpu_has_bf16=*/true), dtype == at::kHalf);
    EXPECT_TRUE(generate::is_faster_in_fp32(files, /*cpu_has_bf16=*/false));
  }
}

TEST(Models, AConfigMayHoldTheInfinityThatPythonWrites) {
  const TempFolder folder;
  folder.write("config.json", R"({"time_step_limit": [0.0, Infinity], "name": "\"Infinity"})");
  EXPECT_EQ(generate::open_model(folder).config.get<std::string>("name"), "\"Infinity");
}

}  // namespace bigtorch
