#include "support/models.h"

namespace bigtorch {
namespace {

struct MyModel : nn::Module {
  at::Tensor buf = register_buffer("buf", torch::tensor(0));
  ModulePtr l = register_module("l", nn::Linear(1, 1));
  ModulePtr inner = register_module("inner", group({{"l", nn::Linear(1, 1)}}));
};

struct MyModel2 : MyModel {
  void reset_parameters() const { buf.fill_(3); }
};

template <class T>
concept CanAskForMeta = requires(T value) {
  has_meta_device_parameters_or_buffers(value);
};

}  // namespace

TEST(Materialize, MaterializeMetaTensors) {
  const auto model =
      init_empty_weights([] { return std::make_shared<MyModel>(); }, {.include_buffers = true});
  EXPECT_ERROR(materialize_meta_tensors(*model, "cpu"),
               "MyModel.reset_parameters` method is implemented");
  EXPECT_TRUE(model->parameters()[0].is_meta());

  const auto model2 =
      init_empty_weights([] { return std::make_shared<MyModel2>(); }, {.include_buffers = true});
  materialize_meta_tensors(*model2, "cpu");
  EXPECT_EQ(model2->buf.item<int>(), 3);
  EXPECT_EQ(model2->parameters().size(), 4U);
  for (const auto& parameter : model2->parameters()) EXPECT_NE(parameter.item<float>(), 0);
}

TEST(Materialize, ListedClassesAndStockModulesAreReset) {
  const auto make = [] {
    return group({{"own", std::make_shared<MyModel2>()},
                  {"norm", nn::BatchNorm1d(2)},
                  {"lstm", nn::LSTM(2, 2)},
                  {"attention", nn::MultiheadAttention(2, 1)}});
  };
  const auto model = init_empty_weights(make, {.include_buffers = true});
  materialize_meta_tensors<MyModel2>(*model, "cpu");
  EXPECT_FALSE(has_meta_device_parameters_or_buffers(model));
  EXPECT_TRUE(identical(state_dict(model).at("norm.running_var"), torch::ones({2})));
  EXPECT_TRUE(state_dict(model).at("lstm.weight_hh_l0").all().item<bool>());
}

TEST(Materialize, HasMetaDeviceParametersOrBuffers) {
  const nn::Linear module(2, 2);
  const nn::Linear meta = init_empty_weights([] { return nn::Linear(2, 2); });
  EXPECT_FALSE(has_meta_device_parameters_or_buffers(module));
  EXPECT_TRUE(has_meta_device_parameters_or_buffers(meta));
  EXPECT_TRUE(has_meta_device_parameters_or_buffers(nn::Sequential(module, meta, nn::ReLU())));
  EXPECT_TRUE(has_meta_device_parameters_or_buffers(
      group({}, {}, {{"buffer", torch::ones({2}, at::kMeta)}})));
  EXPECT_FALSE(has_meta_device_parameters_or_buffers(torch::optim::SGD(module->parameters(), 0.1)));
  EXPECT_TRUE(has_meta_device_parameters_or_buffers(torch::optim::SGD(meta->parameters(), 0.1)));
  static_assert(CanAskForMeta<nn::Linear> && !CanAskForMeta<std::nullptr_t> &&
                !CanAskForMeta<at::Tensor>);
}

}  // namespace bigtorch
