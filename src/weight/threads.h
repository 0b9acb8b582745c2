#pragma once

// Shares the work of the CPU kernels among LibTorch's threads.

#include <ATen/Parallel.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "bigtorch/error.h"
#include "kernels/cpu.h"

namespace bigtorch::detail {

/// Work that is too small to wake threads for. If this thread runs a kernel on several while the
/// job lives, one of them does it first, and the others take more of the kernel's work meanwhile.
class SideJob {
 public:
  explicit SideJob(c10::function_ref<void()> work)
      : work_(work), outer_(std::exchange(current(), this)) {}
  ~SideJob() { current() = outer_; }
  SideJob(const SideJob&) = delete;
  SideJob& operator=(const SideJob&) = delete;

  /// Null if this thread has none.
  [[nodiscard]] static SideJob*& current() {
    thread_local SideJob* job = nullptr;
    return job;
  }

  /// Does the work, unless a thread has begun it.
  void run_once() {
    if (!begun_.test_and_set()) work_();
  }

 private:
  c10::function_ref<void()> work_;
  SideJob* outer_;
  std::atomic_flag begun_;
};

/// A kernels::ParallelFor. at::parallel_for is inline, so it would need this library to be built
/// with the very OpenMP runtime that LibTorch has. This entry is compiled into LibTorch.
inline void on_torch_threads(std::int64_t count, std::int64_t grain,
                             const kernels::RangeWork& work) {
  if (count <= grain) return work(0, count);
  // A thread takes a share of what is left each time, so one that is held up delays the end little.
  const std::int64_t threads =
      std::min<std::int64_t>(at::get_num_threads(), (count - 1) / grain + 1);
  std::atomic<std::int64_t> next = 0;
  SideJob* const side_job = SideJob::current();
  auto take_ranges = [&] {
    if (side_job != nullptr) side_job->run_once();
    for (std::int64_t begin = next; begin < count; begin = next) {
      const std::int64_t end =
          std::min(begin + ((count - begin) / (2 * threads * grain) + 1) * grain, count);
      if (next.compare_exchange_strong(begin, end)) work(begin, end);
    }
  };
  const auto run = [](std::int64_t /*begin*/, std::int64_t /*end*/, void* context) {
    (*static_cast<decltype(take_ranges)*>(context))();
  };
  // The kernels throw nothing but std::bad_alloc.
  if (torch_parallel_for(0, threads, 1, run, &take_ranges) != 0)
    fail<BudgetError>("there is no memory left for the kernels of a packed weight");
}

}  // namespace bigtorch::detail
