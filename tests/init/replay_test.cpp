// What a constructor computes under init_empty_weights is what it computes without it.

#include <ATen/CPUGeneratorImpl.h>

#include <cfenv>

#include "support/models.h"

namespace bigtorch {
namespace {

using Constructor = std::function<at::Tensor()>;

at::Tensor member_after_empty_init(const Constructor& constructor) {
  at::Tensor member;
  (void)init_empty_weights([&] {
    member = constructor();
    return nn::Linear(2, 2);
  });
  return member;
}

testing::AssertionResult is_as_ordinary(const Constructor& constructor) {
  return identical(member_after_empty_init(constructor), constructor());
}

at::Tensor large_ramp() { return torch::arange(40'000).view({200, 200}); }

}  // namespace

TEST(Replay, AnOpUsesTheDefaultDtypeOfItsCall) {
  EXPECT_TRUE(is_as_ordinary([] {
    const caffe2::TypeMeta before = c10::get_default_dtype();
    c10::set_default_dtype(caffe2::TypeMeta::Make<double>());
    at::Tensor result = large_ramp() / 7 + torch::linspace(0, 1, 40'000).view({200, 200});
    c10::set_default_dtype(before);
    return result;
  }));
  EXPECT_EQ(torch::ones({1}).scalar_type(), at::kFloat);
}

TEST(Replay, AnOpUsesTheAutocastOfItsCall) {
  EXPECT_TRUE(is_as_ordinary([] {
    const AutocastGuard autocast(at::kCPU, at::kBFloat16);
    const at::Tensor values = large_ramp() / 7;
    return torch::linear(values.mm(values), values);
  }));
  EXPECT_TRUE(is_as_ordinary([] {
    const at::Tensor values = large_ramp() / 7;
    at::Tensor product = values.mm(values);
    const AutocastGuard autocast(at::kCPU, at::kBFloat16);
    EXPECT_GT(product[1][1].item<float>(), 0);
    return product;
  }));
}

TEST(Replay, AnOpUsesTheRoundingModeOfItsCall) {
  EXPECT_TRUE(is_as_ordinary([] {
    const at::Tensor values = torch::arange(20'000.0);
    std::fesetround(FE_UPWARD);
    at::Tensor result = values / 7;
    std::fesetround(FE_TONEAREST);
    return result;
  }));
}

TEST(Replay, ARandomOpUsesTheSeedOfItsCall) {
  EXPECT_TRUE(is_as_ordinary([] {
    torch::manual_seed(1);
    at::Tensor features = torch::randn({200, 200});
    torch::manual_seed(2);
    return features;
  }));
  EXPECT_TRUE(is_as_ordinary([] {
    at::Generator generator = at::make_generator<at::CPUGeneratorImpl>(3);
    at::Tensor features = torch::empty({200, 200}).normal_(0, 1, generator);
    generator.set_current_seed(4);
    return features;
  }));
}

TEST(Replay, RandomOpsDoNotRepeatEachOther) {
  const at::Tensor draws = member_after_empty_init([] {
    std::vector<at::Tensor> parts;
    for (const int size : {20'000, 20'000, 100, 20'000})
      parts.push_back(torch::rand({size}, at::kDouble).slice(0, 0, 100));
    return torch::cat(parts);
  });
  EXPECT_EQ(std::get<0>(at::_unique(draws)).numel(), 400);
}

TEST(Replay, AnAccessorOutlivesARandomFill) {
  for (const int size : {4, 10'000, 100'000}) {
    for (const bool is_parameter : {false, true}) {
      const at::Tensor copy = member_after_empty_init([&] {
        const at::Tensor tensor = torch::empty({size}).requires_grad_(is_parameter);
        auto values = tensor.accessor<float, 1>();
        const c10::NoGradGuard no_grad;
        tensor.uniform_(0, 1e-9);
        for (int i = 0; i < size; ++i) values[i] += static_cast<float>(i);
        return tensor.clone();
      });
      EXPECT_TRUE(close(copy, torch::arange(size).to(at::kFloat))) << size << ' ' << is_parameter;
    }
  }
}

TEST(Replay, AnAccessorOutlivesAFillOfATensorThatWasComputed) {
  EXPECT_TRUE(close(member_after_empty_init([] {
                      at::Tensor tensor = torch::zeros({200, 200});
                      EXPECT_EQ(tensor[0][0].item<float>(), 0);
                      auto values = tensor.accessor<float, 2>();
                      tensor.uniform_(0, 1e-9);
                      values[199][199] = 5;
                      return tensor[199][199];
                    }),
                    torch::tensor(5.0F)));
}

}  // namespace bigtorch
