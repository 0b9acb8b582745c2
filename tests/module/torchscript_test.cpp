#include <torch/csrc/jit/codegen/fuser/interface.h>
#include <torch/csrc/jit/passes/tensorexpr_fuser.h>
#include <torch/script.h>

#include "support/models.h"

// Its header needs more of LibTorch's internals than every package ships.
namespace torch::jit::tensorexpr {
bool& getTEMustUseLLVMOnCPU();  // NOLINT(readability-identifier-naming)
}

namespace bigtorch {
namespace {

torch::jit::Module script_layer() {
  torch::jit::Module module("Layer");
  module.register_attribute("training", c10::BoolType::get(), false);
  module.register_parameter("weight", torch::randn({8, 8}), false);
  module.register_parameter("bias", torch::randn({8}), false);
  module.define("def forward(self, x):\n  return (x.mm(self.weight) + self.bias).relu() * 2\n");
  return module;
}

/// The fuser is on by default only for GPUs.
struct FuserOnCpu {
  FuserOnCpu() { torch::jit::overrideCanFuseOnCPU(true); }
  ~FuserOnCpu() {
    torch::jit::overrideCanFuseOnCPU(could_fuse);
    torch::jit::tensorexpr::getTEMustUseLLVMOnCPU() = needed_llvm;
  }
  FuserOnCpu(const FuserOnCpu&) = delete;
  FuserOnCpu& operator=(const FuserOnCpu&) = delete;

  bool could_fuse = torch::jit::canFuseOnCPU();
  bool needed_llvm = std::exchange(torch::jit::tensorexpr::getTEMustUseLLVMOnCPU(), false);
};

}  // namespace

TEST(TorchScript, AFileWithMetaParametersStreamsFromACheckpoint) {
  torch::jit::Module model = torch::jit::load(fixture("exported/script_without_weights.pt"));
  ASSERT_TRUE(model.attr("weight").toTensor().is_meta());
  const StateDict weights{{"weight", torch::randn({3, 4})}, {"bias", torch::randn({3})}};
  const TempFolder folder;
  load_checkpoint_and_dispatch(model, folder.save(weights), {.device_map = {{"", "disk"}}});
  const at::Tensor input = torch::randn({2, 4});
  EXPECT_TRUE(close(model.forward({input}).toTensor(),
                    torch::linear(input, weights["weight"], weights["bias"])));
}

TEST(TorchScript, AStreamedModuleRunsWithTheFuserOn) {
  const FuserOnCpu fuser;
  const c10::NoGradGuard no_grad;
  const at::Tensor input = torch::randn({2, 8});
  for (const int calls_before : {0, 3}) {
    torch::jit::Module module = script_layer();
    const StateDict weights = state_dict(module);
    const at::Tensor expected = (input.mm(weights["weight"]) + weights["bias"]).relu() * 2;
    for (int i = 0; i < calls_before; ++i) module.forward({input});
    load_checkpoint_and_dispatch(module, TempFolder().save(weights), on_disk());
    for (int i = 0; i < 4; ++i) EXPECT_TRUE(close(module.forward({input}).toTensor(), expected));
  }
}

TEST(TorchScript, AStreamedModuleCanBeClonedAndFrozen) {
  const c10::NoGradGuard no_grad;
  const at::Tensor input = torch::randn({2, 8});
  torch::jit::Module module = script_layer();
  const at::Tensor expected = module.forward({input}).toTensor();
  load_checkpoint_and_dispatch(module, TempFolder().save(state_dict(module)), on_disk());
  EXPECT_TRUE(close(torch::jit::freeze(module).forward({input}).toTensor(), expected));

  torch::jit::Module copy = module.clone();
  load_checkpoint_and_dispatch(module, TempFolder().save(state_dict(script_layer())), on_disk());
  EXPECT_TRUE(close(copy.forward({input}).toTensor(), expected));
  EXPECT_FALSE(close(module.forward({input}).toTensor(), expected));
}

}  // namespace bigtorch
