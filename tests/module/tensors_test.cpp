#include "support/devices.h"

namespace bigtorch {

TEST(Tensors, SetModuleTensorToMetaAndCpu) {
  ModelForTest model;
  check_set_module_tensor_for_device(model, "cpu", "meta");
}

TEST(Tensors, SetModuleTensorSetsDtype) {
  ModelForTest model;
  set_module_tensor_to_device(model, "linear1.weight", "cpu", {model->linear1->weight, at::kHalf});
  EXPECT_EQ(model->linear1->weight.scalar_type(), at::kHalf);
  EXPECT_TRUE(model->linear1->weight.requires_grad());
}

TEST(Tensors, SetModuleTensorChecksShape) {
  ModelForTest model;
  EXPECT_ERROR(set_module_tensor_to_device(model, "linear1.weight", "cpu", {torch::zeros({2, 2})}),
               "linear1.weight", "[4, 3]", "[2, 2]");
  EXPECT_ERROR(set_module_tensor_to_device(model, "linear1.wieght", "cpu"), "'linear1.weight'");
}

TEST(Tensors, ASwappedParameterTrainsFromScratch) {
  nn::Linear layer(2, 1);
  layer(torch::ones({1, 2})).sum().backward();
  set_module_tensor_to_device(layer, "weight", "meta");
  {
    const torch::InferenceMode inference;
    set_module_tensor_to_device(layer, "weight", "cpu", {torch::ones({1, 2})});
  }
  EXPECT_FALSE(layer->weight.grad().defined());
  layer(torch::full({1, 2}, 3.0)).sum().backward();
  EXPECT_TRUE(identical(layer->weight.grad(), torch::full({1, 2}, 3.0)));
}

TEST(Tensors, NamedTensors) {
  const nn::BatchNorm1d norm(4);
  EXPECT_EQ(keys_of(named_module_tensors(norm)),
            (Names{"weight", "bias", "running_mean", "running_var", "num_batches_tracked"}));
  EXPECT_EQ(keys_of(named_module_tensors(norm, {.include_buffers = false})),
            (Names{"weight", "bias"}));

  const ModelForTestImpl on_stack;
  EXPECT_TRUE(named_module_tensors(on_stack).empty());
  Names names{"linear1.weight", "linear1.bias",   "batchnorm.weight",
              "batchnorm.bias", "linear2.weight", "linear2.bias"};
  EXPECT_EQ(keys_of(named_module_tensors(on_stack, {.include_buffers = false, .recurse = true})),
            names);
  names.insert(names.end(), {"batchnorm.running_mean", "batchnorm.running_var",
                             "batchnorm.num_batches_tracked"});
  EXPECT_EQ(keys_of(named_module_tensors(on_stack, {.recurse = true})), names);
}

TEST(Tensors, CastFloatingRefusesAnOverflowBeforeAnyChange) {
  ModelForTest model;
  model->batchnorm->running_var.fill_(1e6);
  EXPECT_ERROR(cast_floating(model, at::kHalf), "batchnorm.running_var", "overflows");
  EXPECT_EQ(model->linear1->weight.scalar_type(), at::kFloat);
}

TEST(Tensors, TooDeepAModelIsRefused) {
  ModulePtr model = group({});
  for (int i = 0; i < 300; ++i) model = group({{"m", model}});
  EXPECT_ERROR(state_dict(model), "256 levels");
}

}  // namespace bigtorch
