// `bigtorch run` and `bigtorch-generate --program`.

#include "exported/programs.h"
#include "programs/command.h"

namespace bigtorch {
namespace {

TEST(RunCommand, FindsInputsByNameAndWritesTheOutputs) {
  const RecordedCall call = recorded_calls("language")[0];
  const TempFolder folder;
  const fs::path inputs = folder.save(call.inputs) / "model.safetensors";
  Names command{"bigtorch", "run",       program_file("language_graph"), "--inputs",
                inputs,     "--outputs", folder / "out.safetensors"};
  EXPECT_TRUE(Command(command).refused("exported without its weights"));
  command.insert(command.end(), {"--weights", fixture("exported/language_weights.safetensors")});
  EXPECT_TRUE(Command(command).shows("output  float32[2, 5, 64]"));
  EXPECT_TRUE(close(load_state_dict(folder / "out.safetensors")["output"], call.outputs["output"]));
}

TEST(GenerateProgram, GivesTheTokensOfTransformersForAModelThatHasNoPort) {
  const fs::path folder = fixture("exported/mixtral");
  Names command{"bigtorch-generate", folder, "--json", "--max-new-tokens", "8"};
  nlohmann::json expected;
  for (const auto& answer : nlohmann::json::parse(read_bytes(folder / "answers.json"))) {
    const std::string prompt = answer["prompt"].dump();
    command.insert(command.end(), {"--token-ids", prompt.substr(1, prompt.size() - 2)});
    expected.push_back(answer["tokens"]);
  }
  for (const char* name : {"mixtral", "mixtral_without_cache"}) {
    Names whole = command;
    whole.insert(whole.end(), {"--program", program_file(name), "--draft", "lookup"});
    const Command result(whole);
    ASSERT_EQ(result.status, 0) << result.err;
    EXPECT_EQ(result.json()["token_ids"], expected) << name;
  }
  command.insert(command.end(), {"--program", program_file("autocast")});
  EXPECT_TRUE(Command(command).refused("its first input is not token ids"));
}

}  // namespace
}  // namespace bigtorch
