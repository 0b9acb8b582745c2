#include "support/devices.h"
#include "support/faults.h"

namespace bigtorch {

TEST(Load, LoadCheckpointInModel) {
  for (const auto& checkpoint : model_for_test_checkpoints()) {
    ModelForTest model;
    load_checkpoint_in_model(model, checkpoint);
    model->eval();
    EXPECT_TRUE(computes_as_python(model));
    EXPECT_TRUE(model->linear1->weight.requires_grad());
  }
}

TEST(Load, LoadCheckpointInModelDiskOffload) {
  const TempFolder folder;
  for (const bool offload_buffers : {false, true}) {
    ModelForTest model;
    model->eval();
    const DeviceMap map{{"linear1", "cpu"}, {"batchnorm", "disk"}, {"linear2", "cpu"}};
    load_checkpoint_in_model(
        model, fixture("model_for_test/pt_model.bin"),
        {.device_map = map, .offload_folder = folder, .offload_buffers = offload_buffers});
    EXPECT_TRUE(model->linear1->weight.is_cpu() && model->linear2->weight.is_cpu());
    EXPECT_TRUE(model->batchnorm->weight.is_meta());
    EXPECT_EQ(model->batchnorm->running_mean.is_meta(), offload_buffers);
    EXPECT_ERROR(model(torch::ones({2, 3})), "batchnorm.", "dispatch_model");
    dispatch_model(model, map, {.offload_buffers = offload_buffers});
    EXPECT_TRUE(computes_as_python(model));
    EXPECT_TRUE(folder.list().empty());
  }
}

TEST(Load, DtypeLeavesIntegersTablesAndKeptModules) {
  ModelForTest model;
  const at::Tensor table = model->register_buffer("table", torch::arange(8.0));
  load_checkpoint_in_model(model, fixture("model_for_test/pt_model.bin"),
                           {.dtype = at::kHalf, .keep_in_fp32_modules = {"linear2", "near1"}});
  EXPECT_EQ(model->linear1->weight.scalar_type(), at::kHalf);
  EXPECT_EQ(model->linear2->weight.scalar_type(), at::kFloat);
  EXPECT_EQ(model->batchnorm->num_batches_tracked.scalar_type(), at::kLong);
  EXPECT_EQ(table.scalar_type(), at::kFloat);
}

TEST(Load, DtypeDoesNotDependOnPlacement) {
  const at::Tensor stored = torch::rand({600, 300}).to(at::kBFloat16);
  const TempFolder folder;
  folder.save({{"w", stored}});
  for (LoadOptions options : {on_cpu(), on_disk()}) {
    const auto load = [&] {
      const ModulePtr model = group({}, {{"w", torch::zeros(stored.sizes())}});
      load_checkpoint_and_dispatch(model, folder, options);
      return model->parameters()[0] * 1;
    };
    EXPECT_TRUE(identical(load(), stored.to(at::kFloat)));
    options.use_checkpoint_dtype = true;
    EXPECT_TRUE(identical(load(), stored));
    options.dtype = at::kDouble;
    EXPECT_TRUE(identical(load(), stored.to(at::kDouble)));
  }
}

TEST(Load, AnOverflowInACastNamesTheTensor) {
  const TempFolder folder;
  const ModulePtr model = group({}, {{"w", torch::zeros({2})}});
  LoadOptions options{.dtype = at::kHalf};
  load_checkpoint_and_dispatch(model, folder.save({{"w", torch::tensor({-INFINITY, 65504.F})}}),
                               options);
  folder.save({{"w", torch::tensor({-INFINITY, 7e4F})}});
  EXPECT_ERROR(load_checkpoint_and_dispatch(model, folder, options), "'w'", "overflows float16");
  options.device_map = {{"", "disk"}};
  load_checkpoint_and_dispatch(model, folder, options);
  EXPECT_ERROR(model->parameters()[0].sum(), "'w'", "overflows float16");
}

TEST(Load, AnOverflowInComputeDtypeNamesTheTensor) {
  nn::Linear model(nn::LinearOptions(1, 1).bias(false));
  load_checkpoint_and_dispatch(model, TempFolder().save({{"weight", torch::full({1, 1}, 7e4)}}),
                               {.compute_dtype = at::kHalf});
  EXPECT_ERROR(model(torch::ones({1, 1}, at::kHalf)), "'weight'", "overflows float16");
  EXPECT_ERROR(model->weight.sum(), "'weight'", "overflows float16");
}

TEST(Load, AComputedTableKeepsItsDtypeEvenIfTheFileHasIt) {
  Saved<ModulePtr> saved([] {
    return group({{"layer", nn::Linear(2, 2)}}, {}, {{"frequencies", torch::arange(8.0).exp()}});
  });
  EXPECT_TRUE(
      identical(saved.load({.dtype = at::kBFloat16})->buffers()[0], saved.reference->buffers()[0]));
}

TEST(Load, AnyFailureLeavesTheModelAsItWas) {
  SavedMlp saved;
  const TempFolder other;
  save_model(mlp(256, 8), other, {.max_shard_size = "1MB"});
  const auto load = [&](const LoadOptions& options) {
    load_checkpoint_and_dispatch(saved.reference, other, options);
  };

  EXPECT_ERROR_OF(BudgetError, load(within(100)), "budget for device cpu is 100", "at least");
  EXPECT_ERROR(load({.device_map = {{"", 100}}}), "device 100");
  EXPECT_ERROR_OF(
      Cancelled,
      load({.progress = [](std::int64_t done, std::int64_t total) { return done < total / 2; }}),
      "cancelled");
  {
    int large_reads = 0;
    const faults::Inject fault(faults::Call::kRead, [&](std::size_t& count) {
      return count > 100'000 && ++large_reads > 1 ? EIO : 0;
    });
    EXPECT_ERROR(load({}), "safetensors", "Input/output error");
  }
  fs::resize_file(other / "model-00003-of-00003.safetensors", 5000);
  EXPECT_ERROR(load({}), "00003-of-00003", "truncated", "5,000");
  fs::remove(other / "model-00003-of-00003.safetensors");
  EXPECT_ERROR(load({}), "00003-of-00003", "missing");
  EXPECT_TRUE(saved.is_exact(saved.reference));
}

TEST(Load, AMappedModelIsExactAndItsWritesStayOutOfTheFile) {
  SavedMlp saved;
  const nn::Sequential model = saved.load({.max_memory = {{"cpu", "1kB"}}, .mmap = true});
  EXPECT_TRUE(saved.is_exact(model));
  model->parameters()[0].zero_();
  EXPECT_TRUE(saved.is_exact(saved.load(on_cpu())));
}

}  // namespace bigtorch
