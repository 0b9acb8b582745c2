#include "support/models.h"

namespace bigtorch {

TEST(Ties, FindTiedParameters) {
  ModelForTest model;
  EXPECT_TRUE(find_tied_parameters(model).empty());
  model->linear2->weight = model->linear1->weight;
  EXPECT_EQ(find_tied_parameters(model), (TiedGroups{{"linear1.weight", "linear2.weight"}}));
}

TEST(Ties, GroupsAreTransitiveAndSorted) {
  nn::Sequential model = mlp(2, 5);
  const auto weight = [&](int i) -> at::Tensor& { return model[i]->as<nn::Linear>()->weight; };
  weight(0) = weight(3);
  weight(1) = weight(2);
  weight(4) = weight(1);
  EXPECT_EQ(find_tied_parameters(model),
            (TiedGroups{{"0.weight", "3.weight"}, {"1.weight", "2.weight", "4.weight"}}));
}

TEST(Ties, ASharedModuleTiesAllItsParameters) {
  const nn::Linear layer(10, 10);
  EXPECT_EQ(find_tied_parameters(nn::Sequential(layer, layer)),
            (TiedGroups{{"0.bias", "1.bias"}, {"0.weight", "1.weight"}}));
}

TEST(Ties, ViewsOfOneBufferAreNotTies) {
  const at::Tensor flat = torch::zeros({8});
  EXPECT_TRUE(find_tied_parameters(group({}, {{"a", flat.slice(0, 0, 4)}, {"b", flat.slice(0, 4)}}))
                  .empty());
}

TEST(Ties, RetieParameters) {
  const ModulePtr model = group({{"block1", mlp(2, 3)}, {"block2", mlp(2, 2)}});
  const TiedGroups groups{{"block1.0.weight", "block2.0.weight"},
                          {"block1.1.weight", "block1.2.weight", "block2.1.weight"}};
  set_module_tensor_to_device(model, "block1.0.weight", "meta");
  retie_parameters(model, groups);
  EXPECT_EQ(find_tied_parameters(model), groups);
  const auto parameters = model->named_parameters();
  EXPECT_TRUE(parameters["block1.0.weight"].is_same(parameters["block2.0.weight"]));
  EXPECT_FALSE(parameters["block1.0.weight"].is_meta());
}

TEST(Ties, TieParametersReachesTheMembersOfAnyClass) {
  const at::Tensor member = torch::zeros({2});
  const ModulePtr model =
      group({}, {{"a", torch::ones({2})}, {"b", member}, {"c", torch::ones({3})}});
  tie_parameters(model, "a", "b");
  set_module_tensor_to_device(model, "a", "cpu", {torch::full({2}, 5.0)});
  EXPECT_TRUE(identical(member, torch::full({2}, 5.0)));
  EXPECT_ERROR(tie_parameters(model, "a", "c"), "[2]", "[3]");
}

TEST(Ties, ATieTakesTheTargetsOwnTiesAlong) {
  const at::Tensor shared = torch::zeros({2});
  const ModulePtr model = group({{"inner", group({}, {{"c", shared.detach()}})}},
                                {{"a", torch::ones({2})}, {"b", shared}, {"d", torch::ones({2})}});
  tie_parameters(model, "a", "b");
  EXPECT_EQ(find_tied_parameters(model), (TiedGroups{{"a", "b", "inner.c"}}));
  retie_parameters(model, {{"d", "inner.c"}});
  EXPECT_EQ(find_tied_parameters(model), (TiedGroups{{"a", "b", "d", "inner.c"}}));
  EXPECT_ERROR(tie_parameters(model, "a", "inner.e"), "'inner.c'");
}

TEST(Ties, CheckTiedParametersOnSameDevice) {
  const TiedGroups groups{{"a.weight", "b.weight"}};
  EXPECT_NO_THROW(check_tied_parameters_on_same_device(groups, {{"", 0}}));
  EXPECT_ERROR(check_tied_parameters_on_same_device(groups, {{"a", 0}, {"b", "cpu"}}), "a.weight",
               "b.weight");
}

}  // namespace bigtorch
