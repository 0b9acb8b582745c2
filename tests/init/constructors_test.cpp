// Ordinary constructors work under init_empty_weights, and their parameters take no memory.

#include <sstream>

#include "support/models.h"
#include "support/process.h"

namespace bigtorch {
namespace {

at::Tensor large_ones() { return torch::ones({300, 300}); }

template <class Body>
void construct_empty(const Body& body) {
  (void)init_empty_weights([&] {
    ModulePtr module = group({});
    body(*module);
    return module;
  });
}

}  // namespace

TEST(Constructors, AMemberMadeWithoutAnOpHasItsValues) {
  std::vector<at::Tensor> members;
  construct_empty([&](nn::Module&) {
    members = {large_ones().data(), large_ones().variable_data(),
               torch::zeros({1}).set_(large_ones()), torch::zeros({400, 400}).set_(large_ones())};
  });
  for (const at::Tensor& member : members) EXPECT_TRUE(identical(member, large_ones()));
}

TEST(Constructors, ABiasCanBeWrittenThroughAnAccessor) {
  for (const int width : {4, 10'000}) {
    at::Tensor copy;
    construct_empty([&](nn::Module& module) {
      const nn::Linear layer = module.register_module("layer", nn::Linear(4, width));
      layer->bias.accessor<float, 1>()[1] = 3;
      copy = layer->bias.detach().clone();
    });
    EXPECT_EQ(copy[1].item<float>(), 3);
  }
}

TEST(Constructors, ACopyOfABiasHasItsRandomValues) {
  at::Tensor copy;
  construct_empty([&](nn::Module&) { copy = nn::Linear(4, 10'000)->bias.detach().clone(); });
  EXPECT_LE(copy.abs().max().item<float>(), 0.5);
  EXPECT_NEAR(copy.std().item<float>(), 0.289, 0.01);
}

TEST(Constructors, PartsOfALargeTensorCanBePrintedAndRead) {
  const auto print = [] {
    const at::Tensor row = (large_ones() * 2)[0].clone();
    std::ostringstream text;
    text << large_ones()[0].slice(0, 0, 3) << large_ones().to(at::kDouble)[1].slice(0, 0, 3)
         << row.accessor<float, 1>()[5];
    return text.str();
  };
  std::string printed;
  construct_empty([&](nn::Module&) { printed = print(); });
  EXPECT_EQ(printed, print());
}

TEST(Constructors, ASubmoduleCanBeReadWithTorchLoad) {
  const nn::Linear trained(300, 300);
  std::stringstream saved;
  torch::save(trained, saved);
  const nn::Linear loaded = init_empty_weights([&] {
    nn::Linear layer(300, 300);
    torch::load(layer, saved);
    return layer;
  });
  EXPECT_TRUE(identical(state_dict(loaded), state_dict(trained)));
}

TEST(Constructors, ATensorCanBeFilledOneElementAtATime) {
  constexpr int kCount = 20'000;
  at::Tensor kept;
  construct_empty([&](nn::Module&) {
    kept = torch::zeros({kCount});
    const at::Tensor dropped = torch::zeros({kCount});
    for (int i = 0; i < kCount; i += 4) {
      kept[i] = 1;
      for (int repeat = 0; repeat < 4; ++repeat) dropped.neg_();
    }
  });
  EXPECT_EQ(kept.sum().item<float>(), kCount / 4);
}

TEST(Constructors, TheGuardFormAllowsChunksOfAParameter) {
  at::Tensor weight;
  std::vector<at::Tensor> chunks;
  {
    const auto guard = init_empty_weights();
    weight = torch::empty({300, 300}).requires_grad_();
    chunks = weight.chunk(3);
    nn::init::normal_(weight);
  }
  set_module_tensor_to_device(group({}, {{"w", weight}}), "w", "cpu", {large_ones()});
  EXPECT_TRUE(identical(chunks[2], torch::ones({100, 300})));
}

TEST(Constructors, ParametersAreNotComputed) {
  SKIP_IF_SANITIZED();
  using Body = std::function<void(nn::Module&, const at::Tensor& weight)>;
  const std::map<std::string, Body> bodies{
      {"a buffer of the same kind",
       [](nn::Module& m, const at::Tensor& w) {
         m.register_buffer("ones", w.new_ones({100'000}));
         m.register_buffer("zeros", torch::zeros_like(w.slice(0, 0, 16)));
       }},
      {"a buffer that it is made from",
       [](nn::Module& m, const at::Tensor& w) {
         const at::Tensor offsets = m.register_buffer("offsets", torch::ones({8, 4096}));
         m.register_parameter("shifted", w.detach().view({512, 8, 4096}) + offsets);
         offsets.mul_(2);
         EXPECT_EQ(offsets[0][0].item<float>(), 2);
       }},
      {"an identity", [](nn::Module&, const at::Tensor& w) { nn::init::eye_(w); }},
      {"other data",
       [](nn::Module&, const at::Tensor& w) {
         const c10::NoGradGuard no_grad;
         w.set_(torch::randn({4096, 4096}));
       }},
      {"its norm", [](nn::Module& m, const at::Tensor& w) {
         m.register_parameter("norm", w.detach().square().sum(1).sqrt());
       }}};
  for (const auto& entry : bodies) {
    const std::int64_t growth = memory_growth([&] {
      construct_empty([&](nn::Module& module) {
        entry.second(module, module.register_parameter("w", torch::randn({4096, 4096})));
      });
    });
    EXPECT_LT(growth, 32 << 20) << entry.first;
  }
}

}  // namespace bigtorch
