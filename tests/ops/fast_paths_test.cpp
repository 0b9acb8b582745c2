// Each op with a handler gives what LibTorch gives for an ordinary tensor, in all its outputs.

#include <torch/script.h>

#include "support/models.h"

namespace bigtorch {
namespace {

using at::indexing::None;
using at::indexing::Slice;
using Outputs = std::vector<at::Tensor>;
using OpOnWeight = std::pair<const char*, std::function<Outputs(const at::Tensor& w)>>;

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define OP(...) OpOnWeight(#__VA_ARGS__, [&](const at::Tensor& w) { return Outputs{__VA_ARGS__}; })

/// Small whole numbers, whose products and sums are exact in any order. Those in a long are too
/// large for fp32.
at::Tensor whole_numbers(at::IntArrayRef sizes, at::ScalarType dtype) {
  const auto draw = [&] { return torch::randint(-1, 2, sizes, at::kDouble); };
  if (c10::isComplexType(dtype)) return torch::complex(draw(), draw()).to(dtype);
  return (draw() * (dtype == at::kLong ? 100'003 : 1)).to(dtype);
}

void expect_same_outputs(const std::vector<OpOnWeight>& ops, const at::Tensor& weight,
                         const at::Tensor& plain) {
  for (const auto& [text, op] : ops) {
    SCOPED_TRACE(text);
    const Outputs expected = op(plain);
    Outputs outputs;
    ASSERT_NO_THROW(outputs = op(weight));
    for (std::size_t i = 0; i < expected.size(); ++i) {
      ASSERT_FALSE(is_offloaded(outputs[i]));
      EXPECT_EQ(outputs[i].dtype(), expected[i].dtype());
      EXPECT_TRUE(outputs[i].equal(expected[i])) << "output " << i;
    }
  }
}

/// Runs `check(weight, plain)` on a matrix of 96 x 64 in every dtype, state and kind of view. In
/// the first state the window holds a few rows only.
template <class Check>
void for_each_weight(const std::vector<at::ScalarType>& dtypes, const Check& check) {
  for (const at::ScalarType dtype : dtypes) {
    const at::Tensor plain = whole_numbers({96, 64}, dtype);
    std::vector<at::Tensor> weights{loaded_weight(plain, within(plain.nbytes() / 3)),
                                    loaded_weight(plain)};
    for (LoadOptions options : {on_cpu(), on_disk()}) {
      options.compute_dtype = dtype;
      if (dtype == at::kFloat || dtype == at::kDouble)
        weights.push_back(loaded_weight(plain.to(at::kHalf), options));
    }
    for (std::size_t state = 0; state < weights.size(); ++state) {
      SCOPED_TRACE(c10::str(dtype, " in state ", state));
      ASSERT_TRUE(is_offloaded(weights[state]));
      check(weights[state], plain);
      check(weights[state]._neg_view(), plain._neg_view());
      if (plain.is_complex()) check(weights[state].conj(), plain.conj());
    }
  }
}

const std::vector kManyDtypes{at::kFloat,        at::kDouble, at::kBFloat16,
                              at::kComplexFloat, at::kLong,   at::kInt};

Outputs bags(const at::Tensor& table, int mode, std::optional<std::int64_t> padding) {
  // The second bag is empty, and the third holds only the last row.
  const auto [sums, bag_of_index, sizes, maxima] =
      at::embedding_bag(table, torch::tensor({90, 7, 33, 95, 7, 60}), torch::tensor({0, 3, 3, 4}),
                        false, mode, false, {}, false, padding);
  return {sums, bag_of_index, sizes, maxima};
}

}  // namespace

TEST(FastPaths, ProductsAreThePlainOps) {
  for_each_weight(kManyDtypes, [](const at::Tensor& weight, const at::Tensor& plain) {
    const at::Tensor x = whole_numbers({2, 5, 64}, plain.scalar_type());
    const at::Tensor y = whole_numbers({5, 96}, plain.scalar_type());
    expect_same_outputs({OP(torch::linear(x, w, y[0]), torch::linear(x[0][0], w)),
                         OP(y.mm(w), y.matmul(w), y[0].matmul(w)),
                         OP(torch::addmm(x[0], y, w), torch::addmm(y[0], x[0], w.t())),
                         OP(y.slice(1, 8, 88).mm(w.slice(0, 8, 88).slice(1, 3, 50))),
                         OP(y.slice(1, 0, 48).mm(w.slice(0, 0, 96, 2)),
                            x[0].slice(1, 0, 48).mm(w.view({128, 48}).t()))},
                        weight, plain);
  });
}

TEST(FastPaths, OtherFormsOfProductGoByBlocksToo) {
  for_each_weight(kManyDtypes, [](const at::Tensor& weight, const at::Tensor& plain) {
    const at::Tensor x = whole_numbers({2, 5, 64}, plain.scalar_type());
    const at::Tensor y = whole_numbers({5, 96}, plain.scalar_type());
    expect_same_outputs(
        {OP(w.mm(x[0].t()), w.matmul(x[0][0]), w.matmul(x.mT()), w.t().matmul(y.t())),
         OP(w.mv(x[0][0]), torch::addmv(y[0], w, x[0][0], 2, -1)),
         OP(torch::addmm(x[0], y, w, 3, 2), torch::linalg_matmul(y, w))},
        weight, plain);
    if (plain.scalar_type() != at::kFloat) return;
    expect_same_outputs(
        {OP(y.to_sparse().mm(w), torch::addmm(torch::full({64}, NAN), y, w, 0, 0.5))}, weight,
        plain);
  });
}

TEST(FastPaths, AutocastAppliesToTheSameOpsAsForAnOrdinaryWeight) {
  at::autocast::set_autocast_enabled(at::kCPU, true);
  for_each_weight({at::kFloat}, [](const at::Tensor& weight, const at::Tensor& plain) {
    const at::Tensor x = whole_numbers({5, 64}, at::kFloat);
    const at::Tensor b = whole_numbers({96}, at::kFloat);
    expect_same_outputs({OP(torch::linear(x, w, b), torch::linalg_matmul(x, w.t())),
                         OP(w.mv(x[0] * 1001), torch::addmv(b, w, x[0] * 1001))},
                        weight, plain);
  });
  at::autocast::set_autocast_enabled(at::kCPU, false);
}

TEST(FastPaths, AnFp16ProductOverflowsOnlyIfItsResultDoes) {
  at::Tensor plain = torch::full({512, 64}, 256, at::kHalf);
  plain.slice(0, 256).neg_();
  const at::Tensor x = torch::full({1, 512}, 64, at::kHalf);
  expect_same_outputs({OP(x.mm(w), torch::addmm(x, x.slice(1, 0, 64), w.t(), 0, 1.0 / 64))},
                      loaded_weight(plain, within(60'000)), plain);
}

TEST(FastPaths, AProductOfTwoOffloadedOperandsGoesByBlocksOfTheLarger) {
  for_each_weight({at::kFloat}, [](const at::Tensor& weight, const at::Tensor& plain) {
    expect_same_outputs({OP(torch::linear(w[3], w), w.mv(w[5]))}, weight, plain);
  });
}

TEST(FastPaths, AProductRefusesWhatThePlainOpRefuses) {
  const at::Tensor w = loaded_weight(torch::ones({8, 8}, at::kHalf),
                                     {.device_map = {{"", "cpu"}}, .compute_dtype = at::kFloat});
  EXPECT_THROW(torch::ones({2, 2, 8}).mm(w), c10::Error);
  EXPECT_THROW(torch::ones({2, 7}).mm(w), c10::Error);
  EXPECT_THROW(torch::ones({2, 8}, at::kDouble).mm(w), c10::Error);
  EXPECT_THROW(torch::addmm(torch::ones({8}, at::kDouble), torch::ones({2, 8}), w), c10::Error);
}

TEST(FastPaths, LookupsAreThePlainOps) {
  const at::Tensor i = torch::tensor({95, 3, 4, 3, 0, 41});
  for_each_weight(kManyDtypes, [&](const at::Tensor& weight, const at::Tensor& plain) {
    expect_same_outputs(
        {OP(torch::embedding(w, i.view({2, 3})), torch::embedding(w, i.to(at::kInt), 3)),
         OP(w.index_select(0, i), w.index_select(0, i[0]), w.index_select(0, i.slice(0, 0, 0))),
         OP(w.index({i - 50}), w.index({i, i % 64}))},
        weight, plain);
  });
}

TEST(FastPaths, OtherFormsOfLookupGoByRowsToo) {
  const at::Tensor i = torch::tensor({47, 3, 4, 3, 0, 41});
  for_each_weight(kManyDtypes, [&](const at::Tensor& weight, const at::Tensor& plain) {
    expect_same_outputs(
        {OP(w.index({i, Slice(2, 9)}), w.index({i, None}), w.index({torch::arange(96) % 5 == 0})),
         OP(torch::embedding(w.slice(0, 7, 90), i), torch::embedding(w.slice(0, 1, 96, 2), i)),
         OP(w.index_select(-2, i), w.t().index_select(1, i), w.t().index({Slice(), i})),
         OP(w.view({48, 2, 64}).index_select(0, i), w.view({-1}).index_select(0, i * 99))},
        weight, plain);
  });
}

TEST(FastPaths, AnEmbeddingBagGivesAllFourOutputs) {
  for_each_weight(
      {at::kFloat, at::kBFloat16}, [](const at::Tensor& weight, const at::Tensor& plain) {
        for (const int mode : {0, 1, 2}) {
          for (const auto padding : {std::optional<std::int64_t>(), {7}, {-1}, {11}}) {
            SCOPED_TRACE(c10::str("mode ", mode, ", padding ", padding.value_or(-99)));
            expect_same_outputs(
                {{"embedding_bag", [&](const at::Tensor& w) { return bags(w, mode, padding); }}},
                weight, plain);
          }
        }
      });
}

TEST(FastPaths, CopiesAndCastsAreOrdinaryTensors) {
  for_each_weight(kManyDtypes, [](const at::Tensor& weight, const at::Tensor& plain) {
    const at::ScalarType wide = at::kComplexDouble;
    expect_same_outputs(
        {OP(w.clone(), w.t().contiguous(), w.select(1, 5).clone(), w.slice(0, 1, 96, 7).clone()),
         OP(torch::zeros({2, 96, 64}, wide).copy_(w), w[3].expand({4, 64}).clone()),
         OP(w.to(wide).mul_(2), w.to(wide), w.to(at::kBool), w.type_as(torch::zeros({}, wide))),
         OP(torch::as_strided_copy(w[1], {3}, {2}, 7))},
        weight, plain);
    EXPECT_EQ(weight.t().clone().strides(), plain.t().clone().strides());
    EXPECT_NE(weight.to(wide).const_data_ptr(), nullptr);
    EXPECT_TRUE(weight.equal(plain) && !weight.equal(plain.flip(0)));
  });
}

TEST(FastPaths, ACastInForwardRoundsAndOverflowsAsUsual) {
  const at::Tensor plain = torch::tensor({{1.5F, -2.7F}, {7e4F, 0.F}});
  expect_same_outputs({OP(w.to(at::kLong), w.to(at::kHalf))}, loaded_weight(plain), plain);
}

TEST(FastPaths, AViewUnderAnotherDtypeReadsItsOwnRows) {
  const at::Tensor plain = torch::randn({96, 63});
  expect_same_outputs({OP(w[7].view(at::kInt) + 0, w[9].view(at::kByte) + 0,
                          w.view(-1).view(at::kLong).slice(0, 32, 40) + 0)},
                      loaded_weight(plain, within(2000)), plain);
}

TEST(FastPaths, AResultNeverPointsIntoBorrowedMemory) {
  const at::Tensor plain = torch::randn({8, 8}).to(at::kBFloat16).to(at::kFloat);
  const at::Tensor w = loaded_weight(plain.to(at::kBFloat16),
                                     {.device_map = {{"", "cpu"}}, .compute_dtype = at::kFloat});
  const at::Tensor same = torch::dropout(w, 0.5, /*train=*/false);
  const at::Tensor sparse = w.to_sparse();
  (void)w[3].neg();
  EXPECT_TRUE(identical(same, plain));
  EXPECT_TRUE(identical(sparse.to_dense(), plain));
}

TEST(FastPaths, AGroupedProductReadsOnlyTheExpertsInUse) {
  const ModulePtr model = group({}, {{"experts", whole_numbers({8, 256, 256}, at::kFloat)}});
  const at::Tensor plain = model->parameters()[0].detach().clone();
  const LoadReport report =
      load_checkpoint_and_dispatch(model, TempFolder().save({{"experts", plain}}), within("600kB"));
  const at::Tensor tokens = whole_numbers({6, 256}, at::kFloat);
  const at::Tensor ends = torch::tensor({0, 4, 4, 4, 4, 6, 6, 6}, at::kInt);
  expect_same_outputs({OP(at::_grouped_mm(tokens, w.transpose(1, 2), ends))},
                      model->parameters()[0], plain);
  EXPECT_EQ(report.counters().bytes_read, 2 * plain[0].nbytes());
}

TEST(FastPaths, ModuleToStaysOffloadedInBothKindsOfModule) {
  torch::jit::Module model = torch::jit::load(fixture("model_for_test/script.pt"));
  const at::Tensor before = (*model.parameters().begin()).detach().clone();
  load_checkpoint_and_dispatch(model, fixture("model_for_test/script.pt"), on_disk());
  model.to(at::kDouble);
  EXPECT_TRUE(is_offloaded(*model.parameters().begin()));
  EXPECT_TRUE(identical(*model.parameters().begin(), before.to(at::kDouble)));

  SavedMlp saved;
  nn::Sequential eager = saved.load(on_disk());
  eager->to(at::kCPU, at::kDouble);
  EXPECT_TRUE(is_offloaded(eager->parameters()[0]));
  EXPECT_LE(saved.report.counters().bytes_read, saved.report.window_bytes);
}

#undef OP

}  // namespace bigtorch
