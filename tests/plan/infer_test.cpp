#include "support/models.h"

namespace bigtorch {

TEST(Infer, InferAutoDeviceMap) {
  ModelForTest model;
  const DeviceMap split{{"linear1", 0}, {"batchnorm", 1}, {"linear2", 1}};
  EXPECT_EQ(infer_auto_device_map(model, {{{0, 200}, {1, 200}}}), split);
  EXPECT_EQ(infer_auto_device_map(model, {{{0, 200}, {1, 172}, {2, 200}}}), split);
  model->linear1->weight = model->linear2->weight;
  EXPECT_EQ(infer_auto_device_map(model, {{{0, 200}, {1, 200}}}), (DeviceMap{{"", 0}}));

  ModelForTest first;
  const ModelForTest last;
  const nn::Sequential three(first, ModelForTest(), last);
  EXPECT_EQ(
      infer_auto_device_map(three, {{{0, 500}, {1, 500}}}),
      (DeviceMap{{"0", 0}, {"1.linear1", 0}, {"1.batchnorm", 0}, {"1.linear2", 1}, {"2", 1}}));
  EXPECT_EQ(infer_auto_device_map(three, {{{0, 500}, {1, 500}}, {"ModelForTest"}}),
            (DeviceMap{{"0", 0}, {"1", 1}, {"2", 1}}));
  first->linear2->weight = last->linear2->weight;
  EXPECT_EQ(
      infer_auto_device_map(three, {{{0, 400}, {1, 500}}}),
      (DeviceMap{{"0", 0}, {"2.linear2", 0}, {"1", 1}, {"2.linear1", 1}, {"2.batchnorm", 1}}));
}

TEST(Infer, WithTiedWeights) {
  const ModulePtr model =
      group({{"a", ModelForTest()}, {"b", ModelForTest()}, {"c", ModelForTest()}});
  const InferOptions options{{{0, 400}, {1, 500}}};
  tie_parameters(model, "a.linear2.weight", "c.linear2.weight");
  tie_parameters(model, "a.linear2.weight", "b.linear2.weight");
  DeviceMap expected{{"a", 0},           {"b.linear2", 0}, {"c.linear2", 0},  {"b.linear1", 1},
                     {"b.batchnorm", 1}, {"c.linear1", 1}, {"c.batchnorm", 1}};
  EXPECT_EQ(infer_auto_device_map(model, options), expected);
  tie_parameters(model, "a.linear1.weight", "b.linear1.weight");
  expected.set("b.linear1", 0);
  EXPECT_EQ(infer_auto_device_map(model, options), expected);

  const nn::Sequential layers(nn::Linear(4, 4), nn::Linear(6, 6), nn::Linear(4, 4),
                              nn::Linear(6, 6));
  retie_parameters(layers, {{"0.weight", "2.weight"}, {"0.bias", "2.bias"}});
  EXPECT_EQ(infer_auto_device_map(layers, {{{0, 250}, {1, 400}}}),
            (DeviceMap{{"0", 0}, {"1", 1}, {"2", 0}, {"3", 1}}));
}

TEST(Infer, TiedWeightsPartnerModuleSplit) {
  const at::Tensor tied = bytes(512);
  const ModulePtr partner =
      group({{"sub", group({}, {{"p", bytes(128)}})}}, {{"w", tied}, {"p2", bytes(8192)}});
  const DeviceMap map = infer_auto_device_map(
      group({{"a", group({}, {{"p", tied}})}, {"b", partner}}), {{{0, 4096}}});
  EXPECT_EQ(map, (DeviceMap{{"a", 0}, {"b.w", 0}, {"b.p2", "disk"}, {"b.sub", "disk"}}));
}

/// T0pp's sizes: one table under three names, and two stacks of 24 blocks.
TEST(Infer, OnT0pp) {
  InferOptions options{.max_memory = {{0, "10GB"}, {1, "10GB"}, {"cpu", "10GB"}},
                       .no_split_module_classes = {"T5Block"},
                       .dtype = at::kHalf};
  const auto weight = [](std::int64_t rows) { return torch::empty({rows, 4096}, at::kMeta); };
  const at::Tensor table = weight(32128);
  const ModulePtr model = group({{"shared", group({}, {{"weight", table}})}});
  for (const std::string name : {"encoder", "decoder"}) {
    const ModulePtr stack =
        model->register_module(name, group({{"embed_tokens", group({}, {{"weight", table}})}}));
    for (int i = 0; i < 24; ++i) {
      const auto block =
          stack->register_module(std::to_string(i), std::make_shared<nn::Module>("T5Block"));
      block->register_module(
          "rest", group({}, {{"weight", weight((name == "encoder" ? 4 : 8) * 4096 + 2 * 10240)}}));
      block->register_module("wo", group({}, {{"weight", weight(10240)}}));
      options.special_dtypes[c10::str(name, ".", i, ".wo.weight")] = at::kFloat;
    }
  }
  const DeviceMap map = infer_auto_device_map(model, options);
  for (const char* name : {"shared", "encoder.embed_tokens", "decoder.embed_tokens"})
    EXPECT_EQ(map.at(name), 0);
}

TEST(Infer, WithBuffers) {
  ModelForTest model;
  model->linear1->register_buffer("extra", torch::zeros({10, 2}));
  model->batchnorm->register_buffer("extra", torch::zeros({10, 3}));
  model->linear2->register_buffer("extra", torch::zeros({10, 3}));
  for (const bool offload_buffers : {false, true}) {
    EXPECT_EQ(infer_auto_device_map(model, {.max_memory = {{0, 400}, {"cpu", "1GB"}},
                                            .offload_buffers = offload_buffers}),
              (DeviceMap{{"linear1", 0}, {"batchnorm", "cpu"}, {"linear2", "cpu"}}));
  }
  model->register_module("linear3", nn::Linear(4, 5))
      ->register_buffer("extra", torch::zeros({10, 2}));
  for (const int second : {400, 200}) {
    EXPECT_EQ(
        infer_auto_device_map(model, {{{0, 400}, {1, second}, {"cpu", "1GB"}}}),
        (DeviceMap{{"linear1", 0}, {"batchnorm", 1}, {"linear2", "cpu"}, {"linear3", "cpu"}}));
  }
}

TEST(Infer, WarnsOfBuffersThatFitNoGpu) {
  ModelForTest model;
  model->linear1->register_buffer("extra", torch::zeros({10, 2}));
  model->batchnorm->register_buffer("extra", torch::zeros({10, 3}));
  model->linear2->register_buffer("extra", torch::zeros({10, 3}));
  const auto warning = [&](InferOptions options) {
    std::string result;
    options.on_warning = [&](const std::string& text) { result += text; };
    (void)infer_auto_device_map(model, options);
    return result;
  };
  // The offloaded modules have 280 bytes of buffers, and linear1 takes 144 of the GPU's 400.
  const MaxMemory tight{{0, 400}, {"cpu", "1GB"}};
  EXPECT_TRUE(
      warning({.max_memory = tight}).starts_with("the buffers of offloaded modules need 280"));
  EXPECT_EQ(warning({.max_memory = tight, .offload_buffers = true}), "");
  EXPECT_EQ(warning({.max_memory = {{0, 424}, {"cpu", "1GB"}}}), "");
  EXPECT_EQ(warning({.max_memory = {{"cpu", 400}}}), "");
}

TEST(Infer, WithFallbackAllocation) {
  const auto plan = [](ModuleRef model, int budget) {
    return infer_auto_device_map(model, {.max_memory = {{0, budget}}, .fallback_allocation = true});
  };
  const ModulePtr model =
      group({{"m", nn::Sequential(nn::Linear(10, 4), nn::Linear(4, 4), nn::Linear(4, 8))}});
  EXPECT_EQ(infer_auto_device_map(model, {{{0, 256}}}), (DeviceMap{{"", "disk"}}));
  EXPECT_EQ(plan(model, 256), (DeviceMap{{"m.0", "disk"}, {"m.1", 0}, {"m.2", "disk"}}));
  EXPECT_EQ(plan(group({{"m", mlp(10, 3)}}), 30), (DeviceMap{{"", "disk"}}));
  EXPECT_EQ(plan(group({{"a", mlp(20, 2)}, {"b", mlp(20, 2)}, {"c", mlp(20, 2)}}), 5000).at("a.0"),
            0);

  const nn::Sequential tied = mlp(10, 2);
  tie_parameters(tied, "0.weight", "1.weight");
  EXPECT_EQ(plan(tied, 600), (DeviceMap{{"", 0}}));

  const nn::Sequential buffered(nn::Linear(10, 10), nn::BatchNorm1d(10), nn::Linear(10, 10));
  for (const auto& child : buffered->children()) child->register_buffer("extra", torch::zeros({5}));
  EXPECT_EQ(plan(buffered, 678), (DeviceMap{{"1", 0}, {"0", "disk"}, {"2", "disk"}}));
}

TEST(Infer, ASplitModulesOwnBufferIsPlaced) {
  const ModulePtr model = group({{"block", group({{"a", nn::Linear(4, 4)}, {"b", nn::Linear(4, 4)}},
                                                 {}, {{"mask", bytes(8)}})}});
  EXPECT_EQ(infer_auto_device_map(model, {{{0, 165}, {1, 200}}}),
            (DeviceMap{{"block.a", 0}, {"block.b", 0}, {"block.mask", 1}}));
}

TEST(Infer, NamesMatchByComponent) {
  const nn::Sequential many = mlp(10, 15);
  for (int i = 1; i < 15; ++i) tie_parameters(many, "0.weight", std::to_string(i) + ".weight");
  EXPECT_EQ(infer_auto_device_map(many, {{{0, 999}, {"cpu", 9999}}}), (DeviceMap{{"", "cpu"}}));

  const at::Tensor tied = bytes(40);
  const ModulePtr embeddings = group({{"emb", group({}, {{"w", tied}})},
                                      {"body", mlp(2, 2)},
                                      {"out_emb", group({}, {{"w", tied}})}});
  EXPECT_EQ(infer_auto_device_map(embeddings, {{{0, 70}, {1, 99}}}),
            (DeviceMap{{"emb", 0}, {"out_emb", 0}, {"body", 1}}));

  const ModulePtr own =
      group({{"compute", group({{"sub", group({}, {{"w", tied}})}}, {{"w", tied}})}});
  EXPECT_EQ(
      clean_device_map(infer_auto_device_map(own, {{{0, 4}, {"cpu", 96000}}})).begin()->second,
      "cpu");
}

TEST(Infer, NoBudgetIsExceeded) {
  const ModulePtr model =
      group({{"l", group({{"m", group({}, {{"w", bytes(2)}})}}, {}, {{"buf", bytes(1)}})},
             {"k", group({}, {{"w", bytes(1)}})}});
  EXPECT_EQ(infer_auto_device_map(model, {{{0, 1}, {1, 3}, {2, 1}}}),
            (DeviceMap{{"l", 1}, {"k", 2}}));
}

TEST(Infer, ADiskBudgetIsHonoured) {
  EXPECT_EQ(infer_auto_device_map(ModelForTest(), {{{"cpu", 1}, {"disk", 236}}}),
            (DeviceMap{{"", "disk"}}));
  EXPECT_ERROR_OF(BudgetError, infer_auto_device_map(ModelForTest(), {{{"cpu", 1}, {"disk", 235}}}),
                  "236");
}

}  // namespace bigtorch
