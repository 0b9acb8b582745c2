#pragma once

#include "support/models.h"

namespace bigtorch {

#define REQUIRE_ACCELERATORS(count)          \
  if (detail::accelerator_count() < (count)) \
  GTEST_SKIP() << "needs " << (count) << " accelerator(s)"

inline c10::Device gpu(int index) { return Placement(index).device(); }

/// The first accelerator, or else the CPU.
inline c10::Device best_device() { return detail::accelerator_count() > 0 ? gpu(0) : at::kCPU; }

/// Moves a parameter and a buffer there and back, by their own module and by their full names.
inline void check_set_module_tensor_for_device(ModelForTest& model, Placement first,
                                               Placement second) {
  const auto check = [&](nn::Module& module, const std::string& name, const at::Tensor& tensor) {
    EXPECT_EQ(tensor.device(), first.device());
    set_module_tensor_to_device(module, name, second);
    EXPECT_EQ(tensor.device(), second.device());
    SetTensorOptions options;
    if (second.is_meta()) {
      EXPECT_ERROR(set_module_tensor_to_device(module, name, first), name, "give a value");
      options.value = torch::randn(tensor.sizes());
    }
    set_module_tensor_to_device(module, name, first, options);
    EXPECT_EQ(tensor.device(), first.device());
  };
  check(*model->linear1, "weight", model->linear1->weight);
  check(*model, "linear1.weight", model->linear1->weight);
  check(*model->batchnorm, "running_mean", model->batchnorm->running_mean);
  check(*model, "batchnorm.running_mean", model->batchnorm->running_mean);
}

/// The same weights as one file, as an index, and as a folder.
inline std::vector<fs::path> model_for_test_checkpoints() {
  return {fixture("model_for_test/pt_model.bin"),
          fixture("model_for_test/sharded/weight_map.index.json"),
          fixture("model_for_test/sharded")};
}

}  // namespace bigtorch
