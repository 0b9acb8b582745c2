// No tensor that a model computes with is left behind by a load or a save.

#include "support/models.h"

namespace bigtorch {
namespace {

/// Keeps views of a parameter and of a buffer as plain members.
struct KeepsViews : nn::Module {
  at::Tensor qkv = register_parameter("qkv", torch::zeros({384, 64}));
  at::Tensor mean = register_buffer("mean", torch::zeros({64}));
  at::Tensor k = qkv.narrow(0, 128, 128);
  at::Tensor transposed = qkv.t();
  at::Tensor row = mean.view({1, 64});
};

std::shared_ptr<KeepsViews> keeps_views(bool empty) {
  const auto make = [] { return std::make_shared<KeepsViews>(); };
  return empty ? init_empty_weights(make) : make();
}

/// Small integers, which every floating dtype holds exactly.
StateDict values_for_views() {
  return {{"qkv", torch::randint(100, {384, 64}, at::kFloat)},
          {"mean", torch::randint(100, {64}, at::kFloat)}};
}

testing::AssertionResult views_show(const KeepsViews& model, const StateDict& values) {
  const c10::NoGradGuard no_grad;
  const auto read = [](const at::Tensor& view) { return view.clone().to(at::kCPU, at::kFloat); };
  return identical(
      StateDict{{"k", read(model.k)}, {"t", read(model.transposed)}, {"row", read(model.row)}},
      StateDict{{"k", values["qkv"].narrow(0, 128, 128)},
                {"t", values["qkv"].t()},
                {"row", values["mean"].view({1, 64})}});
}

StateDict saved_tensors(ModuleRef model) {
  const TempFolder folder;
  save_model(model, folder);
  return load_state_dict(folder.path);
}

}  // namespace

TEST(StaleTensors, AssignedBuffersOfStockModulesAreSavedAndLoaded) {
  const auto make = [](double value) {
    nn::BatchNorm1d norm(2);
    norm->running_mean = torch::full({2}, value);
    norm->running_var = torch::full({2}, value + 1);
    nn::BCEWithLogitsLoss loss;
    loss->pos_weight = torch::full({2}, value + 2);
    return group({{"norm", norm}, {"loss", loss}});
  };
  const StateDict saved = saved_tensors(make(5));
  EXPECT_TRUE(identical(saved["norm.running_mean"], torch::full({2}, 5.0)));
  EXPECT_TRUE(identical(saved["norm.running_var"], torch::full({2}, 6.0)));
  EXPECT_TRUE(identical(saved["loss.pos_weight"], torch::full({2}, 7.0)));

  const ModulePtr model = make(0);
  load_checkpoint_in_model(model, TempFolder().save(saved));
  EXPECT_TRUE(
      identical(model->children()[0]->as<nn::BatchNorm1d>()->running_mean, torch::full({2}, 5.0)));
}

TEST(StaleTensors, AssignedSubmodulesOfStockModulesAreSavedAndLoaded) {
  nn::TransformerEncoderLayer layer(nn::TransformerEncoderLayerOptions(4, 1).dim_feedforward(4));
  layer->linear1 = nn::Linear(4, 4);
  layer->self_attn->out_proj = nn::Linear(4, 4);
  layer->self_attn->bias_k = torch::ones({1, 1, 4});
  StateDict saved = saved_tensors(layer);
  EXPECT_TRUE(identical(saved["linear1.weight"], layer->linear1->weight));
  EXPECT_TRUE(identical(saved["self_attn.out_proj.weight"], layer->self_attn->out_proj->weight));
  EXPECT_TRUE(saved.contains("self_attn.bias_k"));

  layer->linear1 = nn::Linear(4, 4);
  load_checkpoint_in_model(layer, TempFolder().save(saved));
  EXPECT_TRUE(identical(layer->linear1->weight, saved["linear1.weight"]));
}

TEST(StaleTensors, ViewsFollowEveryKindOfLoad) {
  LoadOptions all_on_disk = on_disk();
  all_on_disk.offload_buffers = true;
  const std::vector<LoadOptions> kinds{
      {}, on_cpu(), all_on_disk, {.dtype = at::kBFloat16}, {.compute_dtype = at::kDouble}};
  for (const bool empty : {false, true}) {
    for (std::size_t first = 0; first < kinds.size(); ++first) {
      const auto model = keeps_views(empty);
      for (const std::size_t kind : {first, first, (first + 1) % kinds.size()}) {
        const StateDict values = values_for_views();
        load_checkpoint_and_dispatch(*model, TempFolder().save(values), kinds[kind]);
        EXPECT_TRUE(views_show(*model, values)) << empty << ' ' << first << ' ' << kind;
      }
    }
  }
}

TEST(StaleTensors, AViewSeenByEmptyInitIsStreamedAndCastWithItsParameter) {
  const auto model = keeps_views(/*empty=*/true);
  LoadOptions options = on_disk();
  options.dtype = at::kBFloat16;
  load_checkpoint_and_dispatch(*model, TempFolder().save(values_for_views()), options);
  EXPECT_TRUE(is_offloaded(model->k));
  EXPECT_EQ(model->k.scalar_type(), at::kBFloat16);
  EXPECT_FALSE(model->k.requires_grad());
}

TEST(StaleTensors, WritesAndGradientsPassThroughAViewAfterALoad) {
  for (const bool empty : {false, true}) {
    const auto model = keeps_views(empty);
    load_checkpoint_in_model(*model, TempFolder().save(values_for_views()));
    model->k.sum().backward();
    ASSERT_TRUE(model->qkv.grad().defined());
    EXPECT_EQ(model->qkv.grad().sum().item<float>(), 128 * 64);
    model->mean.fill_(-1);
    EXPECT_TRUE(identical(model->row, torch::full({1, 64}, -1.0)));
  }
}

TEST(StaleTensors, ViewsFollowTheOtherWaysToSetATensor) {
  for (const bool empty : {false, true}) {
    const auto model = keeps_views(empty);
    StateDict values = values_for_views();
    for (const auto& [name, value] : values)
      set_module_tensor_to_device(model, name, "cpu", {value});
    EXPECT_TRUE(views_show(*model, values));

    values = values_for_views();
    const FlatModel flat = flatten_inference_model(
        group({}, {{"qkv", values["qkv"].clone()}}, {{"mean", values["mean"].clone()}}));
    restore_inference_model(flat.buffer, flat.metadata, model);
    EXPECT_TRUE(views_show(*model, values));

    values = values_for_views();
    load_checkpoint_in_model(*model, TempFolder().save(values), on_disk());
    dispatch_model(model, {{"", "disk"}});
    EXPECT_TRUE(views_show(*model, values));
  }
}

TEST(StaleTensors, AViewFollowsATie) {
  const nn::Linear source(2, 2);
  const nn::Linear target(2, 2);
  const at::Tensor view = target->weight.detach().t();
  const ModulePtr model = group({{"a", source}, {"b", target}});
  tie_parameters(model, "a.weight", "b.weight");
  EXPECT_TRUE(identical(view, source->weight.t()));
  set_module_tensor_to_device(model, "a.weight", "cpu", {torch::ones({2, 2})});
  EXPECT_TRUE(identical(view, torch::ones({2, 2})));
  EXPECT_TRUE(identical(target->weight, torch::ones({2, 2})));
}

TEST(StaleTensors, AnAliasMadeWithoutAnOpFollowsAfterEmptyInit) {
  at::Tensor alias;
  const nn::Linear layer = init_empty_weights([&] {
    nn::Linear made(300, 300);
    alias = made->weight.data();
    return made;
  });
  const nn::Linear trained(300, 300);
  load_checkpoint_in_model(layer, TempFolder().save(state_dict(trained)));
  EXPECT_TRUE(identical(alias, trained->weight));
}

TEST(StaleTensors, AViewThatCannotFollowThrows) {
  const nn::Linear layer(4, 4);
  const TempFolder first;
  load_checkpoint_and_dispatch(layer, first.save(state_dict(nn::Linear(4, 4))), on_disk());
  const at::Tensor cached = layer->weight.t();
  load_checkpoint_and_dispatch(layer, TempFolder().save(state_dict(nn::Linear(4, 4))), on_disk());
  EXPECT_ERROR_OF(std::exception, cached.sum().item<float>(), "view of 'weight'");

  at::Tensor as_integers;
  const nn::Linear cast = init_empty_weights([&] {
    nn::Linear made(4, 4);
    as_integers = made->weight.view(at::kInt);
    return made;
  });
  load_checkpoint_in_model(cast, first.path, {.dtype = at::kHalf});
  EXPECT_ERROR_OF(std::exception, as_integers.sum().item<int>(), "view of 'weight'");
}

TEST(StaleTensors, ABufferOfWhichParametersAreSlicesFollowsThem) {
  const at::Tensor whole = torch::zeros({4});
  const ModulePtr model = group({}, {{"a", whole.slice(0, 0, 2)}, {"b", whole.slice(0, 2)}});
  const at::Tensor values = torch::arange(4.0);
  load_checkpoint_in_model(
      model, TempFolder().save({{"a", values.slice(0, 0, 2)}, {"b", values.slice(0, 2)}}));
  EXPECT_TRUE(identical(whole, values));
  EXPECT_EQ(model->parameters()[1].data_ptr<float>(), whole.data_ptr<float>() + 2);
}

TEST(StaleTensors, ARegisteredViewThatTheFileLacksFollowsOrIsRefused) {
  const TempFolder folder;
  folder.save({{"w", torch::full({2, 2}, 7.0)}});
  for (const LoadOptions& options : {on_cpu(), on_disk()}) {
    const at::Tensor weight = torch::arange(4.0).view({2, 2}).clone();
    const at::Tensor view = weight.t();
    try {
      load_checkpoint_and_dispatch(group({}, {{"w", weight}}, {{"t", view}}), folder.path, options);
      EXPECT_TRUE(identical(view, torch::full({2, 2}, 7.0)));
    } catch (const CheckpointError& error) {
      EXPECT_TRUE(std::string(error.what()).starts_with("'t' is a view of 'w'")) << error.what();
    }
  }
}

TEST(StaleTensors, AnEarlierStateDictKeepsItsValues) {
  for (const ModulePtr& model :
       {ModulePtr(keeps_views(/*empty=*/false)),
        group({}, {{"qkv", torch::zeros({384, 64})}}, {{"mean", torch::zeros({64})}})}) {
    const StateDict before = state_dict(model);
    load_checkpoint_in_model(model, TempFolder().save(values_for_views()));
    EXPECT_TRUE(
        identical(before, {{"qkv", torch::zeros({384, 64})}, {"mean", torch::zeros({64})}}));
  }
}

TEST(StaleTensors, ALoadLeavesAFlatBufferToTheOtherModelsInIt) {
  const nn::Linear first(4, 4);
  const nn::Linear second(4, 4);
  const FlatModel flat = flatten_inference_model(first);
  const at::Tensor before = first->weight.clone();
  const StateDict other = state_dict(nn::Linear(4, 4));
  restore_inference_model(flat.buffer, flat.metadata, second);
  {
    const at::Tensor view = second->weight.t();
    EXPECT_ERROR(load_checkpoint_in_model(second, TempFolder().save(other)), "'weight'", "view");
  }
  load_checkpoint_in_model(second, TempFolder().save(other));
  EXPECT_TRUE(identical(second->weight, other["weight"]));
  EXPECT_TRUE(identical(first->weight, before));
}

TEST(StaleTensors, ABufferFromAnEarlierFileDoesNotPassForTheConstructors) {
  const at::Tensor computed = torch::full({8}, 0.5);
  const StateDict lacking{{"w", torch::ones({4})}};
  const auto after_loading = [&](const at::Tensor& buffer) {
    ModulePtr model = init_empty_weights([] {
      return group({}, {{"w", torch::ones({4})}}, {{"b", torch::full({8}, 0.5)}});
    });
    load_checkpoint_and_dispatch(model,
                                 TempFolder().save({{"w", torch::ones({4})}, {"b", buffer}}));
    return model;
  };
  EXPECT_ERROR_OF(
      CheckpointError,
      load_checkpoint_and_dispatch(after_loading(computed * 14), TempFolder().save(lacking)),
      "tensors: b.");
  EXPECT_EQ(load_checkpoint_and_dispatch(after_loading(computed), TempFolder().save(lacking))
                .kept_buffers,
            Names{"b"});
}

}  // namespace bigtorch
