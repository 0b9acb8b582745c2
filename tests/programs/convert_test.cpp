#include "programs/command.h"

namespace bigtorch {
namespace {

/// What bigtorch-generate prints for a prompt, with these further arguments.
nlohmann::json continuation(const fs::path& model, const std::vector<std::string>& more = {}) {
  std::vector<std::string> words{"bigtorch-generate", model, "--prompt", "Hello there", "--json",
                                 "--max-new-tokens",  "6"};
  words.insert(words.end(), more.begin(), more.end());
  const Command command(words);
  EXPECT_EQ(command.status, 0) << command.err;
  return command.json()["token_ids"];
}

}  // namespace

TEST(Convert, AModelsFolderKeepsItsConfigAndTokenizer) {
  const TempFolder in;
  const fs::path model = in / "text";
  fs::copy(fixture("generate/smollm"), model);
  fs::rename(model / "model.safetensors", model / "tuned.safetensors");
  std::string config = read_bytes(model / "config.json");
  in.write(
      "text/config.json",
      config.replace(
          0, 1,
          R"({"transformers_weights": "tuned.safetensors", "limit": -Infinity, "torch_dtype": "float32",)"));
  in.write("text/tokenizer.model", "\xFF\xFE\x01");
  in.write("text/optimizer.pt", "");
  const TempFolder out;
  const Command command(
      {"bigtorch", "convert", in.path, out.path, "--subfolder", "text", "--dtype", "fp16"});
  EXPECT_TRUE(command.shows("copied: config.json")) << command.out << command.err;
  EXPECT_TRUE(command.shows("not copied: expected.safetensors, optimizer.pt\n"));
  for (const char* name : {"tokenizer.json", "tokenizer.model"})
    EXPECT_EQ(read_bytes(out / name), read_bytes(model / name));
  for (const char* text : {R"("torch_dtype": "float16")", R"("limit": -Infinity)"})
    EXPECT_NE(read_bytes(out / "config.json").find(text), std::string::npos) << text;
  EXPECT_TRUE(identical(load_state_dict(out), load_state_dict(model, {.dtype = at::kHalf})));
}

TEST(Convert, AQuantisedCopyRunsAsTheFolderDoesWhenItIsQuantisedAtLoad) {
  const TempFolder in;
  fs::copy(fixture("generate/smollm"), in.path);
  fs::rename(in / "model.safetensors", in / "model.tuned.safetensors");
  in.write("model.safetensors", "not this one");
  const TempFolder out;
  EXPECT_TRUE(Command({"bigtorch", "convert", in.path, out / "q.gguf", "--quantize", "q8_0",
                       "--variant", "tuned"})
                  .shows("tokenizer.json"));
  EXPECT_EQ(out.list(), Names{"q.gguf"});
  EXPECT_EQ(continuation(out / "q.gguf"),
            continuation(in, {"--quantize", "q8_0", "--variant", "tuned"}));
  const TempFolder back;
  EXPECT_EQ(Command({"bigtorch", "convert", out / "q.gguf", back.path}).status, 0);
  EXPECT_EQ(read_bytes(back / "tokenizer.json"), read_bytes(in / "tokenizer.json"));
}

TEST(Convert, CodesThatCannotBeDecodedKeepTheConfigThatSaysSo) {
  // Without the config, the matrix that has lost its scale would pass for plain fp8.
  const fs::path scheme = fixture("schemes/fp8_experts");
  StateDict codes = load_state_dict(scheme, {.keep_codes = true});
  codes.set("y.weight", torch::ones({8, 16}).to(at::kFloat8_e4m3fn));
  const TempFolder in;
  in.save(codes);
  fs::copy(scheme / "config.json", in.path);
  for (const fs::path& source : {in.path, in / "model.safetensors"}) {
    const TempFolder out;
    ASSERT_EQ(Command({"bigtorch", "convert", source, out.path}).status, 0);
    EXPECT_TRUE(identical(load_state_dict(out, {.keep_codes = true}), codes));
    EXPECT_TRUE(identical(load_state_dict(out), load_state_dict(in)));
    EXPECT_ERROR(load_state_dict(out, {.dtype = at::kFloat}), "y.weight", "its scale is missing");
  }
}

TEST(Convert, ADistributedCheckpointBecomesItsModelsWeights) {
  const TempFolder out;
  EXPECT_TRUE(Command({"bigtorch", "convert", fixture("distributed/training"), out.path})
                  .shows("from the entry 'app.model'\nleft out: app.optim\n"));
  EXPECT_TRUE(
      identical(load_state_dict(out), load_state_dict(fixture("distributed/trained.safetensors"))));
}

}  // namespace bigtorch
