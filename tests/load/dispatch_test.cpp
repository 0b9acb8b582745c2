#include <torch/script.h>

#include "support/faults.h"
#include "support/models.h"

namespace bigtorch {

TEST(Dispatch, EveryStrategyIsExactAndKeepsItsBudget) {
  SavedMlp saved;
  for (const char* strategy : {"auto", "sequential", "balanced", "balanced_low_0"}) {
    const auto model = saved.load({.device_map = strategy, .max_memory = {{"cpu", "1.2MB"}}});
    for (int pass = 0; pass < 3; ++pass) EXPECT_TRUE(saved.is_exact(model)) << strategy;
    EXPECT_GT(saved.report.resident_bytes, 0);
    EXPECT_EQ(saved.report.resident_bytes + saved.report.streamed_bytes, saved.size());
    EXPECT_LE(saved.report.counters().peak_bytes.at("cpu"), 1'200'000);
  }
  EXPECT_TRUE(saved.is_exact(saved.load({.device_map = saved.report.device_map})));
  EXPECT_ERROR(LoadOptions{.device_map = "fastest"}, "'fastest'");
  EXPECT_ERROR_OF(BudgetError, saved.load({.max_memory = {{"cpu", "1MB"}, {"disk", "1MB"}}}),
                  "on disk");
}

TEST(Dispatch, AModelThatFitsIsPlain) {
  SavedMlp saved;
  for (const auto& parameter : saved.load(within(saved.size()))->parameters()) {
    EXPECT_FALSE(detail::is_marked(parameter) || parameter.requires_grad());
  }
}

TEST(Dispatch, OffloadsAndUndoes) {
  SavedMlp saved;
  const TempFolder folder;
  const nn::Sequential model = saved.load(on_cpu());
  const at::Tensor weight = model->parameters()[0];
  EXPECT_ERROR(dispatch_model(model, {{"", "disk"}}), "0.weight", "offload folder");
  for (const auto& dispatch : std::vector<std::function<void()>>{
           [&] { cpu_offload(model); },
           [&] { disk_offload(model, folder, {.offload_buffers = true}); },
           [&] {
             dispatch_model(model, {{"", "cpu"}, {"0", "disk"}, {"5", "disk"}});
           }}) {
    dispatch();
    EXPECT_TRUE(is_offloaded(weight) && weight.is_cpu());
    EXPECT_TRUE(saved.is_exact(model));
    EXPECT_TRUE(identical(get_state_dict_offloaded_model(model), state_dict(saved.reference)));
  }
  undispatch_model(model);
  EXPECT_FALSE(is_offloaded(weight));
  EXPECT_TRUE(saved.is_exact(model));
  EXPECT_ERROR(cpu_offload(saved.empty()), "no data");
}

TEST(Dispatch, ModelsThatShareAStaleFolderAreIsolatedAndLeaveNothing) {
  SavedMlp first;
  SavedMlp second;
  const TempFolder folder;
  offload_state_dict(folder, state_dict(mlp(256, 1)));
  const Names stale = folder.list();
  {
    const faults::Inject fault(faults::Call::kWrite, [](std::size_t&) { return ENOSPC; });
    EXPECT_ERROR(disk_offload(first.reference, folder), "No space left", folder.path.string());
  }
  disk_offload(first.reference, folder);
  disk_offload(second.reference, folder);
  EXPECT_TRUE(first.is_exact(first.reference) && second.is_exact(second.reference));
  EXPECT_EQ(folder.list(), stale);
}

TEST(Dispatch, WritesAndRawPointersThrow) {
  ModelForTest model = empty_model_for_test();
  load_checkpoint_and_dispatch(model, fixture("model_for_test/pt_model.bin"),
                               {.device_map = {{"", "disk"}}, .offload_buffers = true});
  const at::Tensor weight = model->linear1->weight;
  EXPECT_ERROR(weight.mul_(2), "linear1.weight", "lost");
  EXPECT_ERROR(weight[0].copy_(torch::ones({3})), "linear1.weight", "lost");
  EXPECT_ERROR_OF(std::exception, weight.data_ptr(), "linear1.weight", "align_module_device");
  EXPECT_ERROR_OF(std::exception, weight.const_data_ptr<float>(), "linear1.weight");
  std::stringstream stream;
  EXPECT_ERROR_OF(std::exception, torch::save(model, stream), "save_model");
  model->train();
  EXPECT_ERROR(model(torch::ones({2, 3})), "batchnorm.", "eval()");
  model->eval();
  EXPECT_TRUE(computes_as_python(model));
}

TEST(Dispatch, ModuleMethodsWorkOrThrow) {
  ModelForTest model = empty_model_for_test();
  load_checkpoint_and_dispatch(model, fixture("model_for_test/pt_model.bin"), on_disk());
  EXPECT_EQ(c10::str(*model), c10::str(*ModelForTest()));
  EXPECT_EQ(c10::str(model->linear1->weight), c10::str(model->linear1->weight.clone()));
  model->to(at::kCPU);
  EXPECT_ERROR(model->to(at::kMeta), "undispatch_model");
  std::stringstream stream;
  torch::save(ModelForTest(), stream);
  EXPECT_ERROR(torch::load(model, stream), "load_checkpoint_and_dispatch");

  auto copy = std::dynamic_pointer_cast<ModelForTestImpl>(model->clone());
  copy->eval();
  EXPECT_TRUE(computes_as_python(copy));
  EXPECT_TRUE(computes_as_python(model));
}

TEST(Dispatch, ACastStaysOffloaded) {
  SavedMlp saved;
  nn::Sequential model = saved.load(on_disk());
  for (const auto dtype : {at::kBFloat16, at::kDouble}) {
    model->to(dtype);
    saved.reference->to(dtype);
    EXPECT_TRUE(is_offloaded(model->parameters()[0]));
    EXPECT_TRUE(identical(model->forward(saved.input.to(dtype)),
                          saved.reference->forward(saved.input.to(dtype))));
  }
}

TEST(Dispatch, ASecondCheckpointReplacesTheFirst) {
  SavedMlp first;
  const SavedMlp second;
  const nn::Sequential model = first.load(within("1MB"));
  EXPECT_ERROR(load_checkpoint_in_model(model, second.folder), "load_checkpoint_and_dispatch");
  EXPECT_TRUE(first.is_exact(model));
  load_checkpoint_and_dispatch(model, second.folder, within("1.5MB"));
  EXPECT_TRUE(second.is_exact(model));
}

TEST(Dispatch, AlignModuleDevice) {
  SavedMlp saved;
  const nn::Sequential model = saved.load(on_disk());
  const auto parameters = model->parameters();
  {
    const auto real = align_module_device(model->children()[1]);
    EXPECT_EQ(parameters[2].const_data_ptr<float>()[5],
              saved.reference->parameters()[2][0][5].item<float>());
    EXPECT_TRUE(is_offloaded(parameters[0]));
    EXPECT_ERROR(parameters[2].zero_(), "lost");
    const auto nested = align_module_device(model);
    EXPECT_TRUE(saved.is_exact(model));
  }
  EXPECT_TRUE(is_offloaded(parameters[0]) && is_offloaded(parameters[2]));
  EXPECT_TRUE(saved.is_exact(model));
}

TEST(Dispatch, TorchScript) {
  const fs::path file = fixture("model_for_test/script.pt");
  torch::jit::Module model = torch::jit::load(file);
  EXPECT_EQ(infer_auto_device_map(model, {{{0, 200}, {1, 200}}}),
            (DeviceMap{{"linear1", 0}, {"batchnorm", 1}, {"linear2", 1}}));
  for (const auto& parameter : model.parameters()) parameter.detach().zero_();
  load_checkpoint_and_dispatch(model, file, on_disk());
  EXPECT_TRUE(is_offloaded(*model.parameters().begin()));
  const StateDict expected = load_state_dict(fixture("model_for_test/expected.safetensors"));
  // The executor optimises the graph after a few runs.
  for (int run = 0; run < 5; ++run)
    EXPECT_TRUE(close(model.forward({expected.at("input")}).toTensor(), expected.at("output")));
}

}  // namespace bigtorch
