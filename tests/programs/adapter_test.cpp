#include "programs/command.h"

namespace bigtorch {

TEST(Generate, WithAnAdapterGivesTheTokensOfTheMergedModel) {
  torch::manual_seed(0);
  const fs::path base = fixture("generate/llama3");
  const std::string module = "model.layers.0.mlp.down_proj";
  StateDict weights = load_state_dict(base);
  const at::Tensor weight = weights.at(module + ".weight");
  const at::Tensor a = torch::randn({2, weight.size(1)});
  const at::Tensor b = torch::randn({weight.size(0), 2});
  const TempFolder adapter;
  fs::rename(adapter.save({{"base_model.model." + module + ".lora_A.weight", a},
                           {"base_model.model." + module + ".lora_B.weight", b}}) /
                 "model.safetensors",
             adapter / "adapter_model.safetensors");
  adapter.write("adapter_config.json", R"({"peft_type": "LORA", "r": 2, "lora_alpha": 6})");
  const TempFolder merged;
  merged.copy(base);
  weights.set(module + ".weight", weight + 3 * b.mm(a));
  merged.save(weights);

  const auto tokens = [](Names words) {
    words.insert(words.begin(), {"bigtorch-generate", "--json", "--dtype", "fp32",
                                 "--max-new-tokens", "8", "--token-ids", "1,2,3"});
    return Command(words).json()["token_ids"];
  };
  const auto adapted = tokens({base, "--adapter", adapter.path});
  EXPECT_EQ(adapted, tokens({merged.path}));
  EXPECT_NE(adapted, tokens({base}));
}

}  // namespace bigtorch
