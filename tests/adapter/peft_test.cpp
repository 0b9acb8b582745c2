// Adapters that PEFT saved give PEFT's results. tests/python/make_adapter_fixtures.py wrote both.

#include <nlohmann/json.hpp>
#include <thread>

#include "support/models.h"

namespace bigtorch {
namespace {

struct AdaptedNet : nn::Module {
  struct Conv1D : nn::Module {
    at::Tensor weight = register_parameter("weight", torch::empty({8, 8}));
    at::Tensor bias = register_parameter("bias", torch::empty({8}));
  };

  struct Block : nn::Module {
    at::Tensor forward(const at::Tensor& x) { return x + down(up(x).tanh()); }
    nn::Linear up = register_module("up", nn::Linear(8, 12));
    nn::Linear down = register_module("down", nn::Linear(nn::LinearOptions(12, 8).bias(false)));
  };

  AdaptedNet() { head->weight = embed->weight; }

  at::Tensor forward(const at::Tensor& tokens) {
    at::Tensor x = conv(embed(tokens).transpose(1, 2)).transpose(1, 2);
    x = x + std::get<0>(attn(x, x.cos(), x.sin()));
    x = x + torch::addmm(square->bias, x.flatten(0, 1), square->weight).view(x.sizes());
    return head(norm(blocks->forward(x)));
  }

  nn::Embedding embed = register_module("embed_tokens", nn::Embedding(10, 8));
  nn::Conv1d conv =
      register_module("conv", nn::Conv1d(nn::Conv1dOptions(8, 8, 3).padding(2).dilation(2)));
  nn::MultiheadAttention attn = register_module("attn", nn::MultiheadAttention(8, 2));
  std::shared_ptr<Conv1D> square = register_module("square", std::make_shared<Conv1D>());
  nn::Sequential blocks = register_module("blocks", nn::Sequential(Block(), Block()));
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({8})));
  nn::Linear head = register_module("lm_head", nn::Linear(nn::LinearOptions(8, 10).bias(false)));
};

std::shared_ptr<AdaptedNet> adapted_net(const LoadOptions& options = {}) {
  auto model = init_empty_weights([] { return std::make_shared<AdaptedNet>(); });
  load_checkpoint_and_dispatch(model, fixture("adapters/base.safetensors"), options);
  return model;
}

Names peft_adapters() { return {"patterns", "layers", "attention", "head", "tied", "saved"}; }

StateDict peft_results() { return load_state_dict(fixture("adapters/expected.safetensors")); }

}  // namespace

TEST(Peft, OutputsAndGradientsAreTheSameWhereverTheBaseIs) {
  const StateDict expected = peft_results();
  for (const LoadOptions& options :
       {LoadOptions{}, on_cpu(), on_disk(), LoadOptions{.device_map = "sequential"}}) {
    const auto model = adapted_net(options);
    for (const std::string& name : peft_adapters()) {
      SCOPED_TRACE(name);
      const Adapter adapter = load_adapter(model, fixture("adapters/" + name), {.trainable = true});
      const auto guard = use_adapter(adapter);
      const at::Tensor output = model->forward(expected.at("tokens"));
      EXPECT_TRUE(close(output, expected.at(name), 1e-4));
      output.sin().sum().backward();
      for (const auto& [key, tensor] : adapter.tensors()) {
        ASSERT_TRUE(tensor.grad().defined()) << key;
        if (key.find("lora_") == std::string::npos || key.find("attn.lora_") != std::string::npos)
          continue;
        EXPECT_TRUE(close(tensor.grad(), expected.at(c10::str(name, "/", key)), 1e-3)) << key;
      }
    }
  }
}

TEST(Peft, EachThreadGetsItsOwnAdapterAndOneWithoutGetsTheBase) {
  const StateDict expected = peft_results();
  const at::Tensor& tokens = expected.at("tokens");
  for (const LoadOptions& options : {on_cpu(), on_disk()}) {
    const auto model = adapted_net(options);
    const at::Tensor base = model->forward(tokens);
    std::vector<std::jthread> threads;
    for (const std::string& name : peft_adapters()) {
      threads.emplace_back([&, name, adapter = load_adapter(model, fixture("adapters/" + name))] {
        const torch::InferenceMode inference;
        const auto guard = use_adapter(adapter);
        for (int i = 0; i < 5; ++i)
          EXPECT_TRUE(close(model->forward(tokens), expected.at(name), 1e-4));
      });
    }
    for (int i = 0; i < 10; ++i) EXPECT_TRUE(identical(model->forward(tokens), base));
  }
}

TEST(Peft, SavingGivesTheFilesThatWereLoaded) {
  const auto model = adapted_net();
  const TempFolder folder;
  for (const std::string name : {"layers", "saved", "patterns"}) {
    const fs::path original = fixture("adapters/" + name);
    const Adapter adapter = load_adapter(model, original / "adapter_model.safetensors");
    const auto guard = use_adapter(adapter);
    save_adapter(adapter, folder);
    StateDict expected;
    for (const auto& [key, tensor] : load_state_dict(original / "adapter_model.safetensors")) {
      if (!key.ends_with("_module.bias") && !key.ends_with("_save.bias")) expected.set(key, tensor);
    }
    EXPECT_TRUE(identical(load_state_dict(folder / "adapter_model.safetensors"), expected));
    EXPECT_EQ(read_bytes(folder / "adapter_config.json"),
              read_bytes(original / "adapter_config.json"));
  }
}

TEST(Peft, ANewAdapterHasTheKeysAndShapesThatPeftGivesIt) {
  const auto model = adapted_net();
  const at::Tensor tokens = peft_results().at("tokens");
  const at::Tensor base = model->forward(tokens);
  for (const auto& [name, modules] :
       std::map<std::string, Names>{{"layers", {"conv", "square", "up"}},
                                    {"attention", {"attn"}},
                                    {"tied", {"embed_tokens", "lm_head"}}}) {
    const Adapter made = make_adapter(model, {.target_modules = modules, .rank = 2});
    const StateDict peft = load_adapter(model, fixture("adapters/" + name)).tensors();
    EXPECT_EQ(made.tensors().size(), peft.size());
    for (const auto& [key, tensor] : made.tensors())
      EXPECT_EQ(tensor.sizes(), peft.at(key).sizes());
    const auto guard = use_adapter(made);
    EXPECT_TRUE(close(model->forward(tokens), base));
  }
  EXPECT_ERROR(make_adapter(model, {.target_modules = {"up", "own"}}), "'own'");
  EXPECT_ERROR(make_adapter(model, {.target_modules = {"norm"}}), "'norm'", "LayerNorm");
  EXPECT_ERROR(make_adapter(model, {.target_modules = {"up"}, .rank = 0}), "rank");
}

TEST(Peft, NamesMayDifferByOnePrefixIfOnlyOneFits) {
  const StateDict expected = peft_results();
  const auto model = adapted_net();
  const fs::path folder = fixture("adapters/patterns");
  for (const ModulePtr& root : {group({{"wrapped", model}}), ModulePtr(model->blocks.ptr())}) {
    const auto guard = use_adapter(load_adapter(root, folder));
    EXPECT_TRUE(close(model->forward(expected.at("tokens")), expected.at("patterns"), 1e-4));
  }
  EXPECT_ERROR(load_adapter(group({{"a", model}, {"b", adapted_net()}}), folder), "fits both");
}

TEST(Peft, WhatIsNotSupportedOrDoesNotFitIsRefusedByName) {
  const auto model = adapted_net();
  const fs::path original = fixture("adapters/patterns");
  const auto load = [&](const std::string& patch, const StateDict& added = {}) {
    const TempFolder folder;
    auto config = nlohmann::json::parse(read_bytes(original / "adapter_config.json"));
    config.merge_patch(nlohmann::json::parse(patch));
    folder.write("adapter_config.json", config.dump());
    StateDict tensors = load_state_dict(original / "adapter_model.safetensors");
    for (const auto& [key, tensor] : added) tensors.set("base_model.model." + key, tensor);
    fs::rename(folder.save(tensors) / "model.safetensors", folder / "lora.safetensors");
    return load_adapter(model, folder / "lora.safetensors");
  };
  for (const auto& patch_and_cause : std::map<std::string, std::string>{
           {R"({"use_dora": true})", "DoRA"},
           {R"({"lora_bias": true})", "lora_bias"},
           {R"({"peft_type": "IA3"})", "IA3"},
           {R"({"layer_replication": [[0, 1]]})", "layer_replication"},
           {R"({"target_parameters": ["w"]})", "target_parameters"},
           {R"({"of_a_later_release": {"on": 1}})", "of_a_later_release"},
           {R"({"init_lora_weights": "pissa"})", "pissa"},
           {R"({"lora_alpha": "8"})", "lora_alpha"},
           {R"({"rank_pattern": {"down": 4}})", "rank 3"},
           {R"({"alpha_pattern": {"(?<=a)b": 4}})", "(?<=a)b"}}) {
    EXPECT_ERROR_OF(CheckpointError, load(patch_and_cause.first), patch_and_cause.second);
  }
  (void)load(R"({"alpha_pattern": {"(((.*)*)*)*x": 4}})");
  const at::Tensor a = torch::zeros({2, 8});
  EXPECT_ERROR(load("{}", {{"blocks.2.up.lora_A.weight", a}}), "blocks.2.up.lora_A", "matches no");
  EXPECT_ERROR(load("{}", {{"blocks.0.up.lora_magnitude_vector", a}}), "lora_magnitude_vector");
  EXPECT_ERROR(load("{}", {{"lm_head.lora_A.weight", a}}), "lm_head.lora_A", "other factor");
  EXPECT_ERROR(load("{}", {{"blocks.0.up.lora_A.weight", a}}), "blocks.0.up", "do not fit");
  EXPECT_ERROR(load("{}", {{"lm_head.weight", a}}), "lm_head.weight", "[10, 8]");
  EXPECT_ERROR(load_adapter(model, fixture("adapters/base.safetensors")), "adapter_config.json");
  EXPECT_ERROR(load_adapter(model, original).parameters(), "trainable");
}

}  // namespace bigtorch
