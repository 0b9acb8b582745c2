#include "support/models.h"

namespace bigtorch {

TEST(Sizes, ComputeModuleSizes) {
  const ModelForTest model;
  std::map<std::string, std::int64_t> expected{{"", 236},
                                               {"linear1", 64},
                                               {"linear1.weight", 48},
                                               {"linear1.bias", 16},
                                               {"linear2", 100},
                                               {"linear2.weight", 80},
                                               {"linear2.bias", 20},
                                               {"batchnorm", 72},
                                               {"batchnorm.weight", 16},
                                               {"batchnorm.bias", 16},
                                               {"batchnorm.running_mean", 16},
                                               {"batchnorm.running_var", 16},
                                               {"batchnorm.num_batches_tracked", 8}};
  EXPECT_EQ(compute_module_sizes(model), expected);

  for (auto& [name, size] : expected) size /= 2;
  for (const char* holds_the_counter : {"", "batchnorm", "batchnorm.num_batches_tracked"})
    expected[holds_the_counter] += 4;
  EXPECT_EQ(compute_module_sizes(model, {.dtype = at::kHalf}), expected);
  cast_floating(model, at::kHalf);
  EXPECT_EQ(compute_module_sizes(model), expected);
}

TEST(Sizes, SpecialDtypesWinOverDtype) {
  const auto sizes =
      compute_module_sizes(ModelForTest(), {at::kHalf, {{"linear2.weight", at::kFloat}}});
  EXPECT_EQ(sizes.at("linear2"), 80 + 10);
}

TEST(Sizes, ComputeModuleTotalBufferSize) {
  ModelForTest model;
  model->linear1->register_buffer("test_buffer", torch::zeros({10, 10}));
  model->register_buffer("test_buffer2", torch::zeros({20, 10}));
  EXPECT_EQ(compute_module_total_buffer_size(model), 1240);
  cast_floating(model, at::kHalf);
  EXPECT_EQ(compute_module_total_buffer_size(model), 624);
}

TEST(Sizes, LargestLayerFollowsNoSplitClasses) {
  const nn::Sequential model(ModelForTest{}, ModelForTest{});
  EXPECT_EQ(get_max_layer_size(model).size, 100);
  EXPECT_EQ(get_max_layer_size(model).names, (Names{"0.linear2", "1.linear2"}));
  for (const char* spelling : {"ModelForTest", "ModelForTestImpl", "bigtorch::ModelForTestImpl"}) {
    const MaximumSizes sizes = calculate_maximum_sizes(model, {{spelling}});
    EXPECT_EQ(sizes.total_size, 472);
    EXPECT_EQ(sizes.largest_layer.size, 236);
  }
}

TEST(Sizes, DtypeByteSizeIsRealStorage) {
  for (const auto dtype :
       {at::kBool, at::kFloat4_e2m1fn_x2, at::kFloat8_e4m3fn, at::kFloat8_e5m2, at::kChar}) {
    EXPECT_EQ(dtype_byte_size(dtype), 1);
  }
  EXPECT_EQ(dtype_byte_size(at::kBFloat16), 2);
  EXPECT_EQ(dtype_byte_size(at::kComplexDouble), 16);
  EXPECT_EQ(compute_module_sizes(group({}, {}, {{"mask", torch::ones({16}, at::kBool)}})).at(""),
            16);
}

}  // namespace bigtorch
