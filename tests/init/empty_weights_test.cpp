#include <sys/resource.h>

#include <thread>

#include "support/models.h"
#include "support/process.h"

namespace bigtorch {
namespace {

/// Large and small computed buffers, by ops with and without a meta kernel.
struct ComputedBuffers : nn::Module {
  ComputedBuffers() {
    register_module("linear", nn::Linear(300, 300));
    const at::Tensor positions = torch::arange(300.0);
    at::Tensor waves = torch::zeros({300, 300});
    waves.slice(1, 0, 150).copy_(torch::outer(positions, positions.slice(0, 0, 150)).sin());
    register_buffer("waves", waves);
    register_buffer("distance", (positions.unsqueeze(0) - positions.unsqueeze(1)).abs().flip(0));
    register_buffer("listed", torch::tensor(std::vector<float>(40'000, 2.5F)));
    total = waves.sum().item<double>();
    waves.mul_(2);
  }

  at::Tensor unregistered = torch::ones({400, 400}).tril();
  double total = 0;
};

}  // namespace

TEST(Init, InitEmptyWeights) {
  const auto build = [](const InitOptions& options) {
    const auto guard = init_empty_weights(options);
    return nn::BatchNorm1d(4);
  };
  const nn::BatchNorm1d norm = build({});
  EXPECT_TRUE(norm->weight.is_meta() && norm->weight.requires_grad());
  EXPECT_TRUE(identical(norm->running_var, torch::ones({4})));
  const nn::BatchNorm1d all = build({.include_buffers = true});
  EXPECT_TRUE(all->weight.is_meta() && all->running_mean.is_meta());
  EXPECT_TRUE(nn::BatchNorm1d(4)->weight.is_cpu());
}

TEST(Init, AVeryLargeModelFitsUnderAnAddressSpaceLimit) {
  SKIP_IF_SANITIZED();
  const auto build = [] {
    const auto most = static_cast<rlim_t>(process_status("VmSize") + 200'000'000);
    const rlimit limit{most, most};
    setrlimit(RLIMIT_AS, &limit);
    const auto model = init_empty_weights([] { return mlp(10'000, 1000); });
    std::_Exit(compute_module_sizes(model).at("") == 400'040'000'000 ? 0 : 1);
  };
  EXPECT_EXIT(build(), testing::ExitedWithCode(0), "^$");
}

TEST(Init, WhatConstructorsComputeIsKept) {
  const ComputedBuffers eager;
  const auto model = init_empty_weights([] { return std::make_shared<ComputedBuffers>(); });
  EXPECT_TRUE(model->parameters()[0].is_meta());
  for (const auto& item : eager.named_buffers(false))
    EXPECT_TRUE(identical(model->named_buffers()[item.key()], item.value()));
  EXPECT_TRUE(identical(model->unregistered, eager.unregistered));
  EXPECT_EQ(model->total, eager.total);
}

TEST(Init, ARandomTensorHasOneValueForAllItsUses) {
  const auto model = init_empty_weights([] {
    const at::Tensor noise = torch::randn({300, 300});
    return group({}, {}, {{"once", noise + 0}, {"twice", noise * 2}});
  });
  EXPECT_TRUE(identical(model->buffers()[0] * 2, model->buffers()[1]));
}

TEST(Init, EachOpSeesItsInputsAsTheyWereThen) {
  const auto model = init_on_device("cpu", [] {
    const at::Tensor step = torch::zeros({300, 300});
    ModulePtr module = group({});
    for (const char* name : {"a", "b", "c"}) module->register_parameter(name, step.add_(1).clone());
    return module;
  });
  for (int i = 0; i < 3; ++i) EXPECT_EQ(model->parameters()[i].max().item<float>(), i + 1);
}

TEST(Init, TiesAndFrozenParametersSurviveACast) {
  const auto model = init_empty_weights([] {
    ModulePtr module = group({{"a", nn::Linear(300, 300)}, {"b", nn::Linear(300, 300)}});
    tie_parameters(module, "a.weight", "b.weight");
    module->register_parameter("frozen", torch::ones({300, 300}), false);
    return module;
  });
  model->to(at::kBFloat16);
  for (const auto& parameter : model->parameters()) {
    EXPECT_TRUE(parameter.is_meta() && parameter.scalar_type() == at::kBFloat16);
  }
  EXPECT_EQ(find_tied_parameters(model), (TiedGroups{{"a.weight", "b.weight"}}));
}

TEST(Init, ComputingWithAnUnloadedModelThrows) {
  ModelForTest model = empty_model_for_test();
  EXPECT_ERROR(model(torch::ones({2, 3})), "linear1.", "load a checkpoint");
  model->to(at::kDouble);
  EXPECT_ERROR(model(torch::ones({2, 3}, at::kDouble)), "linear1.", "load a checkpoint");
}

TEST(Init, ARawWriteIntoALargeTensorWorksOrThrows) {
  const auto make = [] {
    const at::Tensor table = torch::zeros({300, 300});
    table.data_ptr<float>()[7] = 1;
    return group({}, {}, {{"table", table}});
  };
  EXPECT_ERROR_OF(std::exception, init_empty_weights(make), "eager_bytes");
  EXPECT_EQ(init_empty_weights(make, {.eager_bytes = "1MB"})->buffers()[0].sum().item<float>(), 1);
}

TEST(Init, GuardsNestArePerThreadAndSurviveExceptions) {
  nn::Linear inner = nullptr;
  nn::Linear other_thread = nullptr;
  const auto outer = init_empty_weights([&] {
    inner = init_on_device("cpu", [] { return nn::Linear(300, 300); });
    std::thread([&] { other_thread = nn::Linear(300, 300); }).join();
    EXPECT_ERROR(init_empty_weights([]() -> nn::Linear { throw Error("inner"); }), "inner");
    return nn::Linear(300, 300);
  });
  EXPECT_TRUE(outer->weight.is_meta());
  EXPECT_GT(inner->weight.std().item<float>(), 0.01);
  EXPECT_GT(other_thread->weight.std().item<float>(), 0.01);
  EXPECT_NE(nn::Linear(300, 300)->weight.data_ptr(), nullptr);
}

TEST(Init, EmptyInit) {
  const auto draws_random_numbers = [] {
    const at::Tensor before = at::detail::getDefaultCPUGenerator().get_state();
    EXPECT_NE(nn::Linear(2, 2)->weight.data_ptr(), nullptr);
    EXPECT_EQ(nn::LayerNorm(nn::LayerNormOptions({4}))->weight.sum().item<float>(), 4);
    return !before.equal(at::detail::getDefaultCPUGenerator().get_state());
  };
  {
    const EmptyInit skipping(true);
    EXPECT_FALSE(draws_random_numbers());
    const EmptyInit filling(false);
    EXPECT_TRUE(draws_random_numbers());
  }
  EXPECT_TRUE(draws_random_numbers());
}

}  // namespace bigtorch
