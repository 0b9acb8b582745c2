#include "programs/command.h"

namespace bigtorch {

TEST(Commands, Inspect) {
  const auto json =
      Command({"bigtorch", "inspect", fixture("model_for_test/sharded"), "--json"}).json();
  EXPECT_EQ(json["total_bytes"], 236);
  EXPECT_EQ(json["shards"].size(), 3U);
  EXPECT_EQ(json["dtypes"]["int64"], 8);
  EXPECT_TRUE(Command({"bigtorch", "inspect", fixture("model_and_ema.pt"), "--key", ""})
                  .shows("8 tensors"));
  const TempFolder folder;
  EXPECT_TRUE(Command({"bigtorch", "inspect", folder.save({{"a\x1b[2J", torch::ones({3})}})})
                  .shows("a\\x1b[2J  float32[3]"));
  EXPECT_TRUE(Command({"bigtorch", "inspect", folder / "absent"}).refused("does not exist"));
}

TEST(Commands, InspectAndPlanCountPackedBytes) {
  // Eight matrices of 32 columns in Q8_0 and one in F16, and three norms in F32.
  constexpr int kBytes = (2 * 4 + 16 + 5 * 32) * 34 + 16 * 64 + 3 * 128;
  const fs::path path = fixture("gguf/llama.gguf");
  const auto json = Command({"bigtorch", "inspect", path, "--json"}).json();
  EXPECT_EQ(json["total_bytes"], kBytes);
  EXPECT_EQ(json["tensors"]["lm_head.weight"]["dtype"], "Q8_0");
  EXPECT_EQ(json["metadata"]["llama.block_count"], 1);
  EXPECT_TRUE(Command({"bigtorch", "inspect", path}).shows("weight  Q8_0[4, 32]"));
  EXPECT_EQ(Command({"bigtorch", "plan", path, "--max-memory", "cpu=1MB", "--json"})
                .json()["bytes"]["cpu"],
            kBytes);
}

TEST(Commands, ConvertQuantisesIntoAGgufFile) {
  const TempFolder folder;
  const fs::path source = fixture("gguf/llama.gguf");
  EXPECT_TRUE(Command({"bigtorch", "convert", source, folder.path, "--quantize", "q8_0"})
                  .shows("model.gguf"));
  EXPECT_TRUE(Command({"bigtorch", "convert", folder.path, TempFolder().path, "--quantize", "q4_k"})
                  .shows("quantised already"));
  const StateDict converted = load_state_dict(folder);
  for (const auto& [name, values] : load_state_dict(source, {.dtype = at::kFloat}))
    EXPECT_TRUE(close(converted[name], values, 0.02)) << name;
  EXPECT_EQ(
      Checkpoint(folder.path, {.keep_gguf_names = true}).at("blk.0.attn_k.weight").scalar_type(),
      at::kFloat);
  EXPECT_TRUE(Command({"bigtorch", "convert", source, folder / "a.gguf"}).refused("--quantize"));
  EXPECT_TRUE(Command({"bigtorch", "convert", source, folder / "a.gguf", "--quantize", "q3"})
                  .refused("q8_0 and q4_k"));
}

TEST(Commands, AQuantisedCheckpointIsShownPackedAndConvertedToItsValues) {
  const fs::path source = fixture("schemes/gptq");
  const auto weight =
      Command({"bigtorch", "inspect", source, "--json"}).json()["tensors"]["x.weight"];
  EXPECT_EQ(weight["dtype"], "GPTQ int4");
  EXPECT_EQ(weight["shape"], nlohmann::json({32, 64}));
  EXPECT_EQ(weight["bytes"], 32 * (32 + 4 * 3));
  EXPECT_EQ(Command({"bigtorch", "plan", source, "--json"}).json()["bytes"]["cpu"],
            weight["bytes"]);
  const TempFolder values;
  EXPECT_TRUE(Command({"bigtorch", "convert", source, values.path, "--dtype", "fp16"})
                  .shows("--keep-codes"));
  EXPECT_TRUE(identical(load_state_dict(values), load_state_dict(source / "values")));
  EXPECT_EQ(read_bytes(values / "config.json").find("gptq"), std::string::npos);
  const TempFolder codes;
  EXPECT_TRUE(
      Command({"bigtorch", "convert", source, codes.path, "--keep-codes"}).shows("4 tensors"));
  EXPECT_TRUE(identical(load_state_dict(codes, {.keep_codes = true}),
                        load_state_dict(source, {.keep_codes = true})));
  EXPECT_TRUE(identical(load_state_dict(codes), load_state_dict(source)));
}

TEST(Commands, Plan) {
  const auto json = Command({"bigtorch", "plan", fixture("tiny_llama"), "--max-memory",
                             "0=12kB,cpu=5kB", "--json"})
                        .json();
  EXPECT_LE(json["bytes"]["0"], 12'000);
  EXPECT_GT(json["streamed_bytes_per_pass"], 0);
  EXPECT_TRUE(Command({"bigtorch", "plan", fixture("tiny_llama"), "--max-memory", "cpu=9kB"})
                  .shows("classes or ties"));
  EXPECT_TRUE(Command({"bigtorch", "plan", fixture("tiny_llama"), "--max-memory", "cpu=9k"})
                  .refused("ambiguous"));
}

TEST(Commands, APlanWithAProgramKnowsItsTablesTiesAndExperts) {
  const fs::path program = fixture("exported/mixtral.pt2");
  const fs::path weights = fixture("exported/mixtral");
  const ExportedModule model(program);
  const std::int64_t size = compute_module_sizes(model).at("");
  const std::string budget = "cpu=" + std::to_string(size / 2);
  const LoadReport report =
      load_checkpoint_and_dispatch(model, weights, {.max_memory = parse_max_memory(budget)});
  const std::int64_t table = compute_module_sizes(model).at("model.embed_tokens");
  const auto json =
      Command({"bigtorch", "plan", weights, "--program", program, "--max-memory", budget, "--json"})
          .json();
  EXPECT_EQ(json["streamed_table_bytes"], table);
  EXPECT_EQ(json["streamed_bytes_per_pass"], report.streamed_bytes - table);
  EXPECT_EQ(json["resident_bytes"], size - report.streamed_bytes);
  EXPECT_TRUE(Command({"bigtorch", "plan", weights, "--program", program, "--keep-codes"})
                  .refused("do not apply to a program"));
  const TempFolder folder;
  fs::copy(program, folder / "graph");
  const Command alone({"bigtorch", "plan", folder / "graph", "--max-memory", budget});
  EXPECT_TRUE(alone.shows("Each pass reads at most"));
  EXPECT_FALSE(alone.shows("classes or ties"));
}

TEST(Commands, Convert) {
  const TempFolder folder;
  EXPECT_TRUE(Command({"bigtorch", "convert", fixture("model_and_ema.pt"), folder.path})
                  .refused("ema, model"));
  EXPECT_TRUE(Command({"bigtorch", "convert", fixture("model_and_ema.pt"), folder.path, "--key",
                       "ema", "--dtype", "fp16", "--max-shard-size", "24"})
                  .shows("4 tensors"));
  const auto half = [](const at::Tensor& t) { return t.is_floating_point() ? t.to(at::kHalf) : t; };
  EXPECT_TRUE(identical(load_state_dict(folder), recursively_apply(half, sample())));
  EXPECT_EQ(Checkpoint(folder).shards().size(), 2U);
}

TEST(Commands, ConvertWritesNoPartOrCodesAsIfTheyWereTheWeights) {
  const TempFolder in;
  const TempFolder out;
  in.save({{"x.weight", torch::ones({2, 2}).to(at::kFloat8_e4m3fn)}, {"x.w_s", torch::ones({1})}});
  EXPECT_TRUE(
      Command({"bigtorch", "convert", in.path, out.path, "--dtype", "bf16"}).refused("quantised"));
  const std::string shard = fixture("tiny_llama/model-00001-of-00003.safetensors");
  EXPECT_TRUE(Command({"bigtorch", "convert", shard, out.path}).refused("only a part"));
  EXPECT_EQ(out.list(), Names{});
  EXPECT_TRUE(Command({"bigtorch", "inspect", shard}).shows("left out: the other shards"));
  EXPECT_TRUE(Command({"bigtorch", "convert", fixture("traps/beside/losses.pt"), out.path})
                  .shows("from the entry 'model_state_dict'\nleft out: losses"));
}

TEST(Commands, GenerateTakesAConfigAsEditorsSaveItAndRefusesWhatItLacks) {
  const TempFolder folder;
  folder.copy(fixture("tiny_llama"));
  const StateDict expected = load_state_dict(folder / "expected.safetensors");
  const std::string first = std::to_string(expected.at("tokens")[0][0].item<int>());
  const auto generate = [&](const nlohmann::json& change) {
    auto config = nlohmann::json::parse(read_bytes(fixture("tiny_llama/config.json")));
    config.merge_patch(change);
    folder.write("config.json", "\xEF\xBB\xBF" + config.dump(1) + "\r\n");
    return Command({"bigtorch-generate", folder.path, "--token-ids", first, "--max-new-tokens", "3",
                    "--max-memory", "cpu=9kB", "--json"});
  };
  const auto tokens = generate(nlohmann::json::object()).json()["token_ids"];
  EXPECT_EQ(tokens.size(), 3U);
  EXPECT_EQ(tokens[0], expected.at("logits")[0][0].argmax().item<int>());
  EXPECT_TRUE(generate({{"hidden_act", "gelu"}}).refused("hidden_act"));
  EXPECT_TRUE(generate({{"rope_parameters", {{"rope_type", "yarn"}}}}).refused("yarn"));
  EXPECT_TRUE(generate({{"model_type", "mamba"}}).refused("mamba"));
  EXPECT_TRUE(generate({{"num_hidden_layers", 1}}).refused("layers.1."));
}

}  // namespace bigtorch
