#include "support/faults.h"

#include <malloc.h>
#include <sys/resource.h>

#include "support/models.h"
#include "support/process.h"

namespace bigtorch {

TEST(Faults, ShortAndInterruptedReadsRecover) {
  SavedMlp saved;
  const faults::Inject fault(faults::Call::kRead, [calls = 0](std::size_t& count) mutable {
    count = count * 2 / 3 + 1;
    return ++calls % 4 == 0 ? EINTR : 0;
  });
  EXPECT_TRUE(saved.is_exact(saved.load(within("1MB"))));
}

TEST(Faults, AReadErrorThrowsAndTheNextForwardIsRight) {
  SavedMlp saved;
  const nn::Sequential model = saved.load(within("1MB"));
  for (int good = 0; good < 4; ++good) {
    {
      const faults::Inject fault(faults::Call::kRead, [left = good](std::size_t&) mutable {
        return left-- > 0 ? 0 : EIO;
      });
      EXPECT_ERROR(saved.is_exact(model) && saved.is_exact(model), "model.safetensors",
                   "Input/output error");
    }
    EXPECT_TRUE(saved.is_exact(model));
  }
}

TEST(Faults, AnExceptionInForwardReleasesItsWeights) {
  SavedMlp saved;
  nn::Sequential model = saved.load(within("280kB"));
  for (int i = 0; i < 8; ++i)
    EXPECT_THROW(model->ptr<nn::LinearImpl>(i)->forward(torch::ones({2, 3})), c10::Error);
  EXPECT_TRUE(saved.is_exact(model));
}

TEST(Faults, AnyAllocationInAForwardMayFail) {
  SKIP_IF_SANITIZED();
  SavedMlp saved(32, 3);
  nn::Sequential model = saved.load(within(9000));
  ASSERT_TRUE(saved.is_exact(model));
  int number = 0;
  for (bool reached = true; reached;) {
    at::Tensor output;
    faults::fail_allocation(++number);
    try {
      output = model->forward(saved.input);
    } catch (const std::bad_alloc&) {
      output = saved.output;
    }
    reached = faults::fail_allocation(0) == 0;
    ASSERT_TRUE(identical(output, saved.output) && saved.is_exact(model)) << number;
  }
  EXPECT_GT(number, 50);
}

TEST(Faults, RunningOutOfMemoryInALoadSaysWhatToLower) {
  SKIP_IF_SANITIZED();
  SavedMlp saved(5000, 1);
  rlimit before{};
  getrlimit(RLIMIT_AS, &before);
  const rlimit tight{static_cast<rlim_t>(process_status("VmSize") + 50'000'000), before.rlim_max};
  setrlimit(RLIMIT_AS, &tight);
  EXPECT_ERROR_OF(BudgetError,
                  load_checkpoint_and_dispatch(saved.reference, saved.folder, on_cpu()),
                  "Lower max_memory");
  setrlimit(RLIMIT_AS, &before);
  EXPECT_TRUE(saved.is_exact(saved.reference));
}

TEST(Faults, AChangedCheckpointIsNamed) {
  const std::vector<std::function<void(const fs::path&)>> changes{
      [](const fs::path& file) { fs::resize_file(file, 1000); },
      [](const fs::path& file) {
        std::fstream(file, std::ios::in | std::ios::out).seekp(5000) << "new";
      }};
  for (const auto& change : changes) {
    SavedMlp saved;
    const nn::Sequential streamed = saved.load(within("1MB"));
    const nn::Sequential resident = saved.load(on_cpu());
    change(saved.folder / "model.safetensors");
    EXPECT_ERROR(saved.is_exact(streamed), "model.safetensors", "while in use");
    EXPECT_TRUE(saved.is_exact(resident));
  }
}

TEST(Faults, RenameAndDeleteAreHarmless) {
  SavedMlp saved;
  const nn::Sequential model = saved.load(on_disk());
  fs::rename(saved.folder / "model.safetensors", saved.folder / "moved");
  EXPECT_TRUE(saved.is_exact(model));
  fs::remove(saved.folder / "moved");
  EXPECT_TRUE(saved.is_exact(model));
}

TEST(Faults, ItWorksOnTmpfs) {
  SavedMlp saved(256, 8, "/dev/shm");
  EXPECT_TRUE(saved.is_exact(saved.load(within("1MB"))));
  disk_offload(saved.reference, saved.folder);
  EXPECT_TRUE(saved.is_exact(saved.reference));
}

TEST(Faults, AThousandLoadsLeakNothing) {
  SavedMlp saved(256, 4);
  const auto cycles = [&](int count) {
    for (int i = 0; i < count; ++i) ASSERT_TRUE(saved.is_exact(saved.load(within("900kB"))));
  };
  cycles(100);
  const std::int64_t threads = process_status("Threads");
  const std::int64_t descriptors = open_descriptors();
  const std::int64_t mapped = process_status("VmData");
  const std::size_t heap = mallinfo2().uordblks;
  cycles(1000);
  // A thread that was just joined may still be listed.
  EXPECT_LE(process_status("Threads"), threads + detail::kReaders);
  EXPECT_EQ(open_descriptors(), descriptors);
  SKIP_IF_SANITIZED();
  EXPECT_LT(process_status("VmData"), mapped + 20'000'000);
  EXPECT_LT(mallinfo2().uordblks, heap + 50'000);
}

TEST(Faults, ExitingInMidPrefetchIsClean) {
  const auto run = [] {
    // Cast on the way, so that the readers are inside LibTorch as its statics go.
    static const nn::Sequential model = [] {
      SavedMlp saved(1024, 16);
      return saved.load(
          {.device_map = {{"", "disk"}}, .dtype = at::kDouble, .min_window = "100MB"});
    }();
    std::exit(0);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "^$");
}

}  // namespace bigtorch
