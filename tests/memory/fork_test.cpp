// A child may exit, load, run and destroy a model, whatever the parent's readers were doing.

#include <sys/wait.h>

#include "support/faults.h"
#include "support/models.h"

static bool is_child = false;

/// LeakSanitizer asks this. A child lacks the threads that point to what they allocated.
extern "C" int __lsan_is_turned_off() { return is_child ? 1 : 0; }

namespace bigtorch {
namespace {

/// Whether `work` returns true in a child, in time.
template <class Work>
bool succeeds_in_child(const Work& work) {
  const pid_t child = fork();
  if (child == 0) {
    is_child = true;
    alarm(20);
    try {
      std::_Exit(work() ? 0 : 1);
    } catch (...) {
      std::_Exit(2);
    }
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

}  // namespace

/// Reads take a while, so the fork finds them under way. OpenMP does not survive a fork, so the
/// model runs on one thread.
struct Fork : testing::Test {
  Fork() { at::set_num_threads(1); }
  ~Fork() override { at::set_num_threads(threads); }

  int threads = at::get_num_threads();
  SavedMlp saved{256, 12};
  LoadOptions casting{.device_map = {{"", "disk"}}, .dtype = at::kDouble, .min_window = "3MB"};
  at::Tensor input = saved.input.to(at::kDouble);
  faults::Inject slow{faults::Call::kRead, [](std::size_t&) { return usleep(1000), 0; }};
};

TEST_F(Fork, AChildExitsWhileTheParentPrefetches) {
  nn::Sequential model = saved.load(casting);
  for (int round = 0; round < 5; ++round) {
    model->forward(input);
    ASSERT_TRUE(succeeds_in_child([]() -> bool { std::exit(0); }));
  }
}

TEST_F(Fork, AChildRunsReloadsAndDestroysTheParentsModel) {
  nn::Sequential model = saved.load(casting);
  const at::Tensor expected = model->forward(input);
  ASSERT_TRUE(succeeds_in_child([&] { return model->forward(input).equal(expected); }));
  ASSERT_TRUE(succeeds_in_child([&] { return model = nullptr, true; }));
  for (int round = 0; round < 10; ++round) {
    EXPECT_TRUE(identical(model->forward(input), expected));
    ASSERT_TRUE(succeeds_in_child([&] {
      load_checkpoint_and_dispatch(model, saved.folder, casting);
      return model->forward(input).equal(expected);
    }));
  }
}

TEST_F(Fork, NoReadIsUnderWayAtTheFork) {
  std::atomic<int> reading = 0;
  const faults::Inject slower(faults::Call::kRead, [&](std::size_t&) {
    ++reading;
    usleep(20'000);
    return --reading, 0;
  });
  const nn::Sequential model = saved.load(casting);
  while (reading == 0) std::this_thread::yield();
  EXPECT_TRUE(succeeds_in_child([&] { return reading == 0; }));
}

}  // namespace bigtorch
