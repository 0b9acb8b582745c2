// What bigtorch-generate makes of a model's files. tests/python/make_generate_fixtures.py holds the
// cases, and asks transformers for each answer.

#include "generate/generator.h"
#include "generate/model_files.h"
#include "generate/models.h"
#include "programs/command.h"

namespace bigtorch {
namespace {

using generate::Tokens;

nlohmann::json generate_answers() {
  return nlohmann::json::parse(read_bytes(fixture("generate/answers.json")));
}

/// A copy of a fixture with a JSON merge patch for some of its files. A null patch removes its
/// file.
struct PatchedModel : TempFolder {
  PatchedModel(const std::string& model, const nlohmann::json& patches) {
    copy(fixture(model));
    for (const auto& patch : patches.items()) {
      const fs::path file = path / patch.key();
      auto json = nlohmann::json::parse(fs::exists(file) ? read_bytes(file) : "{}");
      json.merge_patch(patch.value());
      if (json.is_null())
        fs::remove(file);
      else
        write(patch.key(), json.dump());
    }
  }
};

/// Up to 16 tokens, with the one that ends the text.
Tokens greedy_tokens(const fs::path& path, const Tokens& prompt) {
  const generate::ModelFiles files = generate::open_model(path);
  const auto model = init_empty_weights([&] { return generate::make_model(files.config); });
  LoadOptions options = files.options;
  options.device_map = DeviceMap{{"", "cpu"}};
  load_checkpoint_and_dispatch(model, files.path, options);
  return generate::Generator(model, {.rules = files.rules, .max_new_tokens = 16})
      .generate({prompt})[0];
}

nlohmann::json encode_texts(const fs::path& path, const nlohmann::json& texts) {
  const generate::Tokenizer tokenizer = generate::open_model(path).tokenizer();
  nlohmann::json ids;
  for (const auto& text : texts) ids.push_back(tokenizer.encode(text));
  return ids;
}

/// Whether opening the model, or encoding a text, throws an error that holds each of `parts`.
testing::AssertionResult model_is_refused(const fs::path& path, const Names& parts) {
  const auto open = [&] {
    const generate::ModelFiles files = generate::open_model(path);
    (void)init_empty_weights([&] { return generate::make_model(files.config); });
    (void)files.tokenizer().encode("the <s> \xE6\x97\xA5");
  };
  return throws<std::runtime_error>(open, parts);
}

/// Sets each of `settings` by itself in that file, and expects an error that names both.
void expect_each_refused(const std::string& model, const std::string& file, const char* settings) {
  const auto each = nlohmann::json::parse(settings);
  for (const auto& setting : each.items()) {
    const PatchedModel folder(model, {{file, {{setting.key(), setting.value()}}}});
    EXPECT_TRUE(model_is_refused(folder, {file, setting.key()}));
  }
}

}  // namespace

TEST(Generate, FollowsTheConfigsAsTransformersDoes) {
  const auto answers = generate_answers();
  ASSERT_GT(answers["generation"].size(), 20U);
  for (const auto& item : answers["generation"]) {
    const PatchedModel folder("generate/" + item["model"].get<std::string>(), item["patches"]);
    EXPECT_EQ(nlohmann::json(greedy_tokens(folder, answers["prompt"])), item["expected"])
        << item["patches"];
  }
}

TEST(Generate, FollowsTheTokenizersFilesAsTransformersDoes) {
  const auto answers = generate_answers();
  ASSERT_GT(answers["tokenizers"].size(), 20U);
  for (const auto& item : answers["tokenizers"]) {
    const PatchedModel folder("generate/" + item["model"].get<std::string>(), item["patches"]);
    EXPECT_EQ(encode_texts(folder, answers["texts"]), item["expected"]) << item["patches"];
  }
}

TEST(Generate, AFolderAndItsGgufFileGiveTransformersTokens) {
  const auto answers = generate_answers();
  ASSERT_EQ(answers["models"].size(), 5U);
  for (const auto& model : answers["models"].items()) {
    for (const char* form : {"", ".gguf"}) {
      const fs::path path = fixture("generate/" + model.key() + form);
      EXPECT_EQ(encode_texts(path, answers["texts"]), model.value()["ids"]) << path;
      EXPECT_EQ(nlohmann::json(greedy_tokens(path, model.value()["ids"][0])),
                model.value()["greedy"])
          << path;
    }
  }
}

TEST(Generate, DecodingGivesBackTheText) {
  const generate::Tokenizer tokenizer =
      generate::open_model(fixture("generate/qwen3.gguf")).tokenizer();
  const std::string text = "the  caf\xC3\xA9\n<|endoftext|>";
  std::string decoded;
  for (const std::int64_t token : tokenizer.encode(text)) decoded += tokenizer.decode(token);
  EXPECT_EQ(decoded, text);
  EXPECT_ERROR_OF(std::runtime_error, tokenizer.encode("caf\xE9"), "UTF-8");
}

TEST(Generate, RefusesGenerationSettingsThatItLacksOrDoesNotKnow) {
  expect_each_refused("generate/llama3", "generation_config.json", R"({
      "num_beams": 4, "penalty_alpha": 0.6, "bad_words_ids": [[3]], "sequence_bias": [[[3], 1.0]],
      "forced_bos_token_id": 3, "forced_eos_token_id": 3, "stop_strings": ["."], "max_time": 1,
      "guidance_scale": 2, "encoder_repetition_penalty": 2, "encoder_no_repeat_ngram_size": 2,
      "exponential_decay_length_penalty": [1, 2], "token_healing": true, "dola_layers": "low",
      "watermarking_config": {}, "cache_implementation": "quantized", "repetition_penalty": 0,
      "suppress_tokens": "3", "a_future_penalty": 2})");
  const PatchedModel folder("generate/llama3", {{"generation_config.json", nullptr},
                                                {"config.json", {{"num_beams", 4}}}});
  EXPECT_TRUE(model_is_refused(folder, {"/config.json", "num_beams"}));
}

TEST(Generate, RefusesModelSettingsThatItLacks) {
  expect_each_refused("generate/llama3", "config.json", R"({
      "is_causal": false, "sliding_window": 4, "attention_chunk_size": 4, "per_layer_config": {},
      "layer_types": ["sliding_attention", "full_attention"], "partial_rotary_factor": 0.5,
      "auto_map": {"AutoModelForCausalLM": "modeling.Mine"}, "architectures": ["LlamaModel"]})");
  expect_each_refused("generate/qwen3", "config.json",
                      R"({"layer_types": ["linear_attention", "full_attention"]})");
  expect_each_refused("tiny_gpt2", "config.json", R"({"num_attention_heads": 4})");
  const PatchedModel nested(
      "generate/qwen3",
      {{"config.json", {{"rope_parameters", {{"full_attention", {{"rope_theta", 5}}}}}}}});
  EXPECT_TRUE(model_is_refused(nested, {"full_attention"}));
}

TEST(Generate, RefusesTokenizerSettingsThatItLacks) {
  expect_each_refused("generate/qwen3", "tokenizer_config.json", R"({
      "split_special_tokens": true, "tokenizer_class": "BertTokenizer", "fix_mistral_regex": true,
      "auto_map": {"AutoTokenizer": ["a.B", null]}, "added_tokens_decoder": {"x": {}}})");
  expect_each_refused("generate/qwen3", "tokenizer.json", R"({
      "normalizer": {"type": "Lowercase"}, "decoder": {"type": "Metaspace"}, "a_future_step": 1})");
  const auto refused = [](const char* patches, const Names& parts) {
    return model_is_refused(PatchedModel("generate/qwen3", nlohmann::json::parse(patches)), parts);
  };
  EXPECT_TRUE(refused(R"({"added_tokens.json": {"<new>": 500}})", {"<new>", "500"}));
  EXPECT_TRUE(
      refused(R"({"tokenizer.json": {"model": {"byte_fallback": true}}})", {"byte_fallback"}));
  EXPECT_TRUE(refused(R"({"tokenizer.json": {"model": {"unk_token": "<unk>"}}})", {"<unk>"}));
  EXPECT_TRUE(refused(R"({"tokenizer.json": {"model": {"merges": [["t"]]}}})", {"merge 0"}));
  EXPECT_TRUE(refused(
      R"({"tokenizer_config.json": {"added_tokens_decoder": {"1": {"content": "<s>", "lstrip": true}}}})",
      {"tokenizer_config.json", "lstrip"}));
}

TEST(Generate, RefusesAnAdapterBesideTheWeightsOrAlone) {
  const PatchedModel beside("generate/llama3", {{"adapter_config.json", {{"peft_type", "LORA"}}}});
  const TempFolder alone;
  fs::copy(beside / "adapter_config.json", alone.path);
  for (const fs::path& folder : {beside.path, alone.path})
    EXPECT_TRUE(model_is_refused(folder, {"adapter_config.json", "PEFT adapter"}));
}

TEST(Generate, RunsTheWeightsThatTheConfigNames) {
  const auto smollm = generate_answers()["models"]["smollm"];
  const PatchedModel folder("generate/smollm",
                            {{"config.json", {{"transformers_weights", "tuned.safetensors"}}}});
  StateDict negated;
  for (const auto& [name, tensor] : load_state_dict(folder / "model.safetensors"))
    negated.set(name, -tensor);
  fs::rename(folder / "model.safetensors", folder / "tuned.safetensors");
  const TempFolder other;
  fs::copy(other.save(negated) / "model.safetensors", folder.path);
  EXPECT_EQ(nlohmann::json(greedy_tokens(folder, smollm["ids"][0])), smollm["greedy"]);
}

TEST(Generate, RefusesGgufMetadataThatItLacks) {
  // Each replacement has the length of what it replaces, so the file stays valid.
  const auto refused = [](const std::string& from, const std::string& to, const Names& parts) {
    std::string bytes = read_bytes(fixture("generate/mistral.gguf"));
    bytes.replace(bytes.find(from), from.size(), to);
    return model_is_refused(TempFolder().write("model.gguf", bytes), parts);
  };
  EXPECT_TRUE(refused("tekken", "viking", {"model.gguf", "tokenizer.ggml.pre", "viking"}));
  EXPECT_TRUE(refused("gpt2", "bert", {"tokenizer.ggml.model", "bert"}));
  EXPECT_TRUE(refused("llama", "mamba", {"architecture", "mamba"}));
  EXPECT_TRUE(refused("llama.rope.freq_base", "llama.residual_scale", {"llama.residual_scale"}));
  EXPECT_TRUE(refused("llama.block_count", "other.block_count", {"llama.block_count"}));
  EXPECT_TRUE(model_is_refused(fixture("generate/qwen3/model.safetensors"), {"not a GGUF"}));
}

TEST(Generate, TheProgramContinuesAPromptFromAGgufFile) {
  const auto answers = generate_answers();
  const fs::path file = fixture("generate/qwen2.gguf");
  const Command run({"bigtorch-generate", file, "--prompt", answers["prompt_text"],
                     "--max-new-tokens", "16", "--max-memory", "cpu=6kB", "--json"});
  ASSERT_EQ(run.status, 0) << run.err;
  EXPECT_EQ(run.json()["token_ids"], answers["continuation"]);
  EXPECT_GT(run.json()["streamed_bytes"], 0);
  EXPECT_EQ(run.err, "");
}

TEST(Generate, TheProgramNamesEachSettingThatItDoesNotUse) {
  const auto answers = generate_answers();
  const PatchedModel folder("generate/qwen2", {{"config.json", {{"made_by", "someone"}}},
                                               {"tokenizer_config.json", {{"lower_case", true}}}});
  const Command run({"bigtorch-generate", folder.path, "--prompt", answers["prompt_text"],
                     "--max-new-tokens", "16", "--json"});
  EXPECT_EQ(run.json()["token_ids"], answers["continuation"]);
  EXPECT_EQ(run.err, "note: " + (folder / "tokenizer_config.json").string() +
                         ": 'lower_case' is not used\nnote: " + (folder / "config.json").string() +
                         ": 'made_by' is not used\n");
}

}  // namespace bigtorch
