// Each folder in fixtures/released holds `sample()` and a device map, as the release of that name
// stored them.

#include "support/models.h"

namespace bigtorch {

TEST(Released, StoredFilesOpenWhole) {
  for (const auto& entry : fs::directory_iterator(fixture("released"))) {
    const fs::path& release = entry.path();
    SCOPED_TRACE(release);
    EXPECT_TRUE(identical(load_state_dict(release / "shards"), sample()));
    EXPECT_TRUE(identical(load_state_dict(release / "offload"), sample()));

    torch::nn::Module model;
    const auto layer = model.register_module("layer", std::make_shared<torch::nn::Module>());
    layer->register_parameter("weight", torch::zeros({3, 4}));
    layer->register_parameter("bias", torch::zeros({3}, at::kBFloat16));
    model.register_buffer("steps", torch::tensor(0));
    model.register_buffer("nothing", torch::zeros({0, 2}));
    const FlatModel flat = load_flat_model(release / "flat.safetensors");
    restore_inference_model(flat.buffer, flat.metadata, model);
    EXPECT_TRUE(identical(state_dict(model), sample()));

    std::string json;
    std::getline(std::ifstream(release / "device_map.json"), json, '\0');
    EXPECT_EQ(device_map_from_json(json),
              (DeviceMap{{"embed", 0}, {"layers.0", "cpu"}, {"layers.1", "disk"}}));
  }
}

}  // namespace bigtorch
