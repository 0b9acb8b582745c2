// Each test here runs on the simulator, and on CUDA where there is a GPU.

#include "support/devices.h"

namespace bigtorch {

TEST(Device, SetModuleTensorToCpuAndGpu) {
  REQUIRE_ACCELERATORS(1);
  ModelForTest model;
  check_set_module_tensor_for_device(model, "cpu", 0);
}

TEST(Device, SetModuleTensorToMetaAndGpu) {
  REQUIRE_ACCELERATORS(1);
  ModelForTest model;
  model->to(gpu(0));
  check_set_module_tensor_for_device(model, 0, "meta");
}

TEST(Device, SetModuleTensorBetweenGpus) {
  REQUIRE_ACCELERATORS(2);
  ModelForTest model;
  model->to(gpu(0));
  check_set_module_tensor_for_device(model, 0, 1);
}

namespace {

void check_load_with_last_layer_on(Placement last) {
  for (const auto& checkpoint : model_for_test_checkpoints()) {
    const ModelForTest model;
    load_checkpoint_in_model(
        model, checkpoint,
        {.device_map = {{"linear1", 0}, {"batchnorm", "cpu"}, {"linear2", last}}});
    EXPECT_EQ(model->linear1->weight.device(), gpu(0));
    EXPECT_TRUE(model->batchnorm->weight.is_cpu());
    EXPECT_EQ(model->linear2->weight.device(), last.device());
    EXPECT_TRUE(identical(state_dict(model), load_state_dict(checkpoint)));
  }
}

struct ExampleStruct {
  at::Tensor a;
  std::vector<at::Tensor> b;
  int c;
};

struct UserDict : std::map<std::string, c10::IValue> {
  using map::map;
};

}  // namespace

TEST(Device, LoadCheckpointInModelOneGpu) {
  REQUIRE_ACCELERATORS(1);
  check_load_with_last_layer_on("cpu");
}

TEST(Device, LoadCheckpointInModelTwoGpu) {
  REQUIRE_ACCELERATORS(2);
  check_load_with_last_layer_on(1);
}

TEST(Device, SendToDevice) {
  const c10::Device device = best_device();
  const at::Tensor tensor = torch::randn({5, 2});
  const std::vector<at::Tensor> list{tensor, tensor};
  const auto check = [&](const at::Tensor& a, const std::vector<at::Tensor>& b, std::int64_t c) {
    for (const at::Tensor& sent : {a, b.at(0), b.at(1)})
      EXPECT_TRUE(sent.device() == device && identical(sent, tensor));
    EXPECT_EQ(c, 1);
  };
  check(send_to_device(tensor, device), send_to_device(list, device), 1);
  std::apply(check, send_to_device(std::tuple(tensor, list, 1), device));
  const ExampleStruct fields = send_to_device(ExampleStruct{tensor, list, 1}, device);
  check(fields.a, fields.b, fields.c);
  const UserDict dict = send_to_device(UserDict{{"a", tensor}, {"b", list}, {"c", 1}}, device);
  check(dict.at("a").toTensor(), dict.at("b").toTensorVector(), dict.at("c").toInt());
}

TEST(Device, LoadStateDict) {
  REQUIRE_ACCELERATORS(1);
  const StateDict tensors =
      load_state_dict(fixture("views.pt"),
                      {.device_map = {{"base", "cpu"}, {"t", 0}, {"part", 0}, {"wide", "disk"}}});
  EXPECT_TRUE(tensors.at("base").is_cpu() && tensors.at("wide").is_cpu());
  EXPECT_EQ(tensors.at("t").device(), gpu(0));
  EXPECT_TRUE(identical(tensors, load_state_dict(fixture("views.pt"))));
}

TEST(Device, InitOnDevice) {
  REQUIRE_ACCELERATORS(1);
  const auto model = init_on_device(0, [] { return ModelForTest(); });
  EXPECT_EQ(model->linear1->weight.device(), gpu(0));
  EXPECT_TRUE(model->batchnorm->running_mean.is_cpu());
  EXPECT_GT(get_max_memory().at(0), 0);
}

TEST(Device, AlignModuleDevice) {
  REQUIRE_ACCELERATORS(1);
  const ModelForTest model;
  const at::Tensor values = model->linear1->weight.detach().clone();
  for (const bool offloaded : {false, true}) {
    if (offloaded) cpu_offload(model, {.execution_device = 0});
    const Placement other = offloaded ? Placement::cpu() : Placement(0);
    {
      const auto real = align_module_device(model->linear1, {.execution_device = other});
      EXPECT_EQ(model->linear1->weight.device(), other.device());
      EXPECT_NE(model->linear2->weight.device(), other.device());
      EXPECT_TRUE(identical(model->linear1->weight, values));
    }
    EXPECT_NE(model->linear1->weight.device(), other.device());
    EXPECT_EQ(is_offloaded(model->linear1->weight), offloaded);
  }
}

TEST(Device, FlattenAndSave) {
  REQUIRE_ACCELERATORS(1);
  SavedMlp saved;
  const TempFolder folder;
  const nn::Sequential model = saved.load({.device_map = {{"", 0}, {"1", "cpu"}, {"2", "disk"}}});
  save_model(model, folder);
  EXPECT_TRUE(identical(load_state_dict(folder), state_dict(saved.reference)));
  EXPECT_EQ(flatten_inference_model(model).buffer.device(), gpu(0));
  EXPECT_TRUE(identical(state_dict(model), state_dict(saved.reference)));
}

}  // namespace bigtorch
