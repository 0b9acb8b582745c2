#include "support/models.h"

namespace bigtorch {

TEST(Flat, ContiguifyRoundtrip) {
  const LayerContainer layer({"param_1", "param_2"});
  const LayerContainer others({"param_1", "param_2", "param_3"});
  std::vector<LayerContainer> made{layer, layer, others};
  std::vector<at::Tensor> values;
  for (auto& container : made) {
    for (const auto& name : container.parameter_names()) {
      EXPECT_FALSE(container.is_populated());
      values.push_back(&container == &made[2] ? torch::rand({16, 16}).t() : torch::rand({16, 16}));
      container.set_dependency(name, values.back());
    }
    EXPECT_TRUE(container.is_populated() && !container.is_initialized());
  }
  const auto [buffer, metadata] =
      flatten_inference_model(std::span(made).first(2), made[2], "NoOpPolicy");
  std::vector<LayerContainer> restored{layer, layer, others};
  restore_inference_model(buffer, metadata, std::span(restored).first(2), restored[2]);

  for (const auto& containers : {made, restored}) {
    auto value = values.begin();
    for (const auto& container : containers) {
      EXPECT_TRUE(container.is_initialized());
      for (const auto& name : container.parameter_names()) {
        EXPECT_TRUE(container[name].is_alias_of(buffer));
        EXPECT_EQ(container[name].is_contiguous(), &container != &containers[2]);
        EXPECT_TRUE(identical(container[name], *value++));
      }
    }
  }
}

TEST(Flat, AParameterIsMadeFromSeveralDependencies) {
  LayerContainer layer({"qkv", "experts"}, {rules::concatenate({"q", "k", "v"}, "qkv"),
                                            rules::stack_numbered("e.#", "experts", 2)});
  const auto parts = torch::rand({5, 2, 3}).unbind();
  const Names names{"q", "k", "v", "e.0", "e.1"};
  for (const int i : {4, 2, 0, 3, 1}) layer.set_dependency(names[i], parts[i]);
  EXPECT_TRUE(identical(layer["qkv"], torch::cat({parts[0], parts[1], parts[2]})));
  EXPECT_TRUE(identical(layer["experts"], torch::stack({parts[3], parts[4]})));
  EXPECT_ERROR(layer.set_dependency("q", parts[0]), "already set");
  EXPECT_ERROR(layer.set_dependency("z", parts[0]), "'z'");
}

TEST(Flat, AnyModuleFlattensSavesAndReopens) {
  ModelForTest model = empty_model_for_test();
  load_checkpoint_and_dispatch(model, fixture("model_for_test/pt_model.bin"), on_disk());
  const TempFolder folder;
  save_flat_model(flatten_inference_model(model), folder / "flat.safetensors");

  const FlatModel flat = load_flat_model(folder / "flat.safetensors");
  for (const auto& [name, entry] : flat.metadata.tensors) EXPECT_EQ(entry.offset % 256, 0);
  ModelForTest restored = empty_model_for_test();
  restore_inference_model(flat.buffer, flat.metadata, restored);
  EXPECT_TRUE(restored->linear2->weight.is_alias_of(flat.buffer));
  EXPECT_TRUE(computes_as_python(restored));
}

TEST(Flat, MetadataIsCheckedAgainstTheBufferAndTheModel) {
  const FlatModel flat = flatten_inference_model(nn::Linear(100, 3));
  EXPECT_ERROR(
      restore_inference_model(flat.buffer.slice(0, 0, 1000), flat.metadata, nn::Linear(100, 3)),
      "'weight'", "1,000");
  EXPECT_ERROR(restore_inference_model(flat.buffer, flat.metadata, nn::Linear(3, 100)), "[3, 100]",
               "[100, 3]");
  EXPECT_ERROR(restore_inference_model(flat.buffer, flat.metadata, ModelForTest()),
               "linear1.weight");
  EXPECT_ERROR(flat_metadata_from_json(R"({"version": 2})"), "version 2");
  EXPECT_ERROR(load_flat_model(fixture("sample/plain.safetensors")), "not a flat model");
}

}  // namespace bigtorch
