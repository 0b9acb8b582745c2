#include "support/models.h"

namespace bigtorch {

TEST(Util, FindDevice) {
  EXPECT_EQ(find_device(std::tuple(1, std::string("a"), torch::tensor({1, 2, 3}))),
            c10::Device(at::kCPU));
  const std::map<std::string, c10::IValue> map{{"a", 1}, {"b", torch::tensor({1, 2, 3})}};
  EXPECT_EQ(find_device(map), c10::Device(at::kCPU));
  EXPECT_EQ(find_device(std::tuple(1, "a")), std::nullopt);
}

TEST(Util, RecursivelyApplyKeepsTypesAndLeavesItsInput) {
  const at::Tensor half = torch::ones({2}, at::kHalf);
  c10::Dict<std::string, at::Tensor> dict;
  dict.insert("a", half);
  const c10::IValue boxed = c10::ivalue::Tuple::create(dict, c10::List<at::Tensor>({half}), 1);
  const auto [value, maybe, either, state, whole] =
      convert_to_fp32(std::tuple(boxed, std::optional(half), std::variant<int, at::Tensor>(half),
                                 StateDict{{"a", half}}, torch::tensor(1)));
  for (const at::Tensor& tensor :
       {value.toTupleRef().elements()[0].toGenericDict().at("a").toTensor(),
        value.toTupleRef().elements()[1].toTensorVector()[0], *maybe, std::get<1>(either),
        state.at("a")}) {
    EXPECT_EQ(tensor.scalar_type(), at::kFloat);
  }
  EXPECT_EQ(whole.scalar_type(), at::kLong);
  EXPECT_EQ(dict.at("a").scalar_type(), at::kHalf);
}

TEST(Util, PatchEnvironment) {
  {
    const auto outer = patch_environment({{"aa", 1}, {"BB", 2}});
    {
      const auto inner = patch_environment({{"aa", 0.5}});
      EXPECT_STREQ(std::getenv("AA"), "0.5");
    }
    EXPECT_STREQ(std::getenv("AA"), "1");
    EXPECT_STREQ(std::getenv("BB"), "2");
  }
  EXPECT_EQ(std::getenv("AA"), nullptr);
  EXPECT_EQ(std::getenv("BB"), nullptr);
}

TEST(Util, HooksRunAroundForward) {
  const auto wrapped = wrap_forward(
      nn::ReLU(), [](at::Tensor& x) { x = -x; },
      [](const at::Tensor& y) { return y.sum().item<int>(); });
  EXPECT_EQ(wrapped->forward(torch::tensor({-3, 5})), 3);
}

namespace {

template <class Wrapped>
void expect_undone(const Wrapped& wrapped, const nn::Linear& original) {
  const nn::Linear extracted = extract_model_from_parallel(wrapped);
  EXPECT_EQ(extracted.get(), original.get());
  std::stringstream stream;
  torch::save(extracted, stream);
  nn::Linear loaded(2, 2);
  loaded->to(original->weight.scalar_type());
  torch::load(loaded, stream);
  EXPECT_TRUE(identical(state_dict(loaded), state_dict(original)));
}

}  // namespace

TEST(Util, CanUndoConvertOutputs) {
  nn::Linear model(2, 2);
  model->to(at::kBFloat16);
  const auto wrapped = convert_outputs_to_fp32(model);
  EXPECT_EQ(wrapped->forward(torch::ones({1, 2}, at::kBFloat16)).scalar_type(), at::kFloat);
  expect_undone(wrapped, model);
}

TEST(Util, CanUndoFp16Conversion) {
  nn::Linear model(2, 2);
  const auto half = autocast(model, at::kCPU, at::kHalf);
  EXPECT_EQ(half->forward(torch::ones({1, 2})).scalar_type(), at::kHalf);
  EXPECT_EQ(model(torch::ones({1, 2})).scalar_type(), at::kFloat);
  expect_undone(convert_outputs_to_fp32(half), model);
}

}  // namespace bigtorch
