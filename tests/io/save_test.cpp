#include <sys/wait.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "support/faults.h"
#include "support/models.h"
#include "support/process.h"

namespace bigtorch {

TEST(Save, ShardsHaveAnIndexAndATieIsWrittenOnce) {
  const nn::Sequential model = mlp(10, 4);
  tie_parameters(model, "0.weight", "3.weight");
  const TempFolder folder;
  save_model(model, folder, {.max_shard_size = 900});
  EXPECT_EQ(folder.list(),
            (Names{"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors",
                   "model.safetensors.index.json"}));
  EXPECT_TRUE(identical(load_state_dict(folder), named_module_tensors(model, {.recurse = true})));
  EXPECT_ERROR(save_model(empty_model_for_test(), folder), "linear1.weight", "no data");
}

TEST(Save, OverTheCheckpointThatTheModelStreamsFrom) {
  SavedMlp saved;
  saved.folder.write("config.json", "{}");
  for (const char* shard_size : {"1MB", "1MB", "2MB", "1GB", "1GB"}) {
    const nn::Sequential model = saved.load(on_disk());
    save_model(model, saved.folder, {.max_shard_size = shard_size});
    EXPECT_TRUE(saved.is_exact(model));
  }
  EXPECT_TRUE(saved.is_exact(saved.load(on_cpu())));
  EXPECT_EQ(saved.folder.list(), (Names{"config.json", "model.safetensors"}));
}

TEST(Save, AFullDiskDamagesNothingAndLeavesNothing) {
  SavedMlp saved;
  for (const int writes : {0, 3, 12}) {
    const faults::Inject fault(faults::Call::kWrite, [left = writes](std::size_t&) mutable {
      return left-- > 0 ? 0 : ENOSPC;
    });
    EXPECT_ERROR(save_model(mlp(256, 8), saved.folder, {.max_shard_size = "1MB"}), "No space left");
    EXPECT_EQ(saved.folder.list(), Names{"model.safetensors"});
  }
  EXPECT_TRUE(saved.is_exact(saved.load(on_cpu())));
}

TEST(Save, ACrashDamagesNothingAndTheNextSaveCleansUp) {
  SavedMlp saved;
  const pid_t child = fork();
  if (child == 0) {
    const auto crash = [](std::int64_t done, std::int64_t total) {
      return done < total || raise(SIGKILL) != 0;
    };
    save_tensors({{"other", LazyTensor(saved.input)}}, saved.folder, {.progress = crash});
    std::_Exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  ASSERT_TRUE(WIFSIGNALED(status));
  save_model(saved.load(on_disk()), saved.folder);
  EXPECT_TRUE(saved.is_exact(saved.load(on_cpu())));
  EXPECT_EQ(saved.folder.list(), Names{"model.safetensors"});
}

TEST(Save, ShortAndInterruptedWritesAreFinished) {
  const faults::Inject fault(faults::Call::kWrite, [calls = 0](std::size_t& count) mutable {
    count = (count + 1) / 2;
    return ++calls % 3 == 0 ? EINTR : 0;
  });
  EXPECT_TRUE(identical(load_state_dict(TempFolder().save(sample())), sample()));
}

TEST(Save, OffloadedWeightsPassInBoundedMemory) {
  SKIP_IF_SANITIZED();
  SavedMlp saved(5000, 1);
  const nn::Sequential model = saved.load(within("10MB"));
  const TempFolder folder;
  EXPECT_LT(memory_growth([&] { save_model(model, folder, {.dtype = at::kDouble}); }), 60'000'000);
  EXPECT_TRUE(identical(Checkpoint(folder).at("0.weight").read(),
                        saved.reference->parameters()[0].to(at::kDouble)));
}

TEST(Save, OffloadStateDictWritesWhatAccelerateDoes) {
  const TempFolder folder;
  offload_state_dict(folder, load_state_dict(fixture("offload")));
  EXPECT_EQ(folder.list(),
            (Names{"index.json", "layer.bias.dat", "layer.weight.dat", "steps.dat"}));
  for (const auto& name : folder.list()) {
    const std::string ours = read_bytes(folder / name);
    const std::string theirs = read_bytes(fixture("offload") / name);
    EXPECT_TRUE(name == "index.json" ? nlohmann::json::parse(ours) == nlohmann::json::parse(theirs)
                                     : ours == theirs)
        << name;
  }
  EXPECT_ERROR(offload_state_dict(folder, {{"../x", bytes(1)}}), "'../x'");
}

TEST(Save, OffloadWeightKeepsEachDtype) {
  const TempFolder folder;
  for (const auto dtype :
       {at::kHalf, at::kFloat, at::kBFloat16, at::kFloat8_e4m3fn, at::kFloat8_e5m2}) {
    const StateDict tensors{{"weight", torch::randn({2, 3}).to(dtype)}};
    offload_state_dict(folder, tensors);
    EXPECT_TRUE(identical(load_state_dict(folder), tensors));
  }
}

}  // namespace bigtorch
