#pragma once

// Shares the work of the CPU kernels among LibTorch's threads.

#include <ATen/Parallel.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <atomic>
#include <utility>
#include <vector>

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

/// What is left of one thread's part of a range.
struct alignas(64) WorkShare {
  std::atomic<std::int64_t> next;
  std::int64_t end;

  /// Takes half of what is left each time, so that a thread that is held up delays the end little.
  void take_all(std::int64_t grain, const kernels::RangeWork& work) {
    for (std::int64_t first = next; first < end; first = next) {
      const std::int64_t last = std::min(first + ((end - first) / (2 * grain) + 1) * grain, end);
      if (next.compare_exchange_strong(first, last)) work(first, last);
    }
  }
};

/// A kernels::ParallelFor. at::parallel_for is inline, so it would need this library to be built
/// with the very OpenMP runtime that LibTorch has. This entry is compiled into LibTorch.
inline void on_torch_threads(std::int64_t count, std::int64_t grain,
                             const kernels::RangeWork& work) {
  if (count <= grain) return work(0, count);
  const std::int64_t grains = (count - 1) / grain + 1;
  const std::int64_t threads = std::min<std::int64_t>(at::get_num_threads(), grains);
  std::vector<WorkShare> shares(threads);
  for (std::int64_t i = 0; i < threads; ++i) {
    shares[i].next = grains * i / threads * grain;
    shares[i].end = std::min(grains * (i + 1) / threads * grain, count);
  }
  SideJob* const side_job = SideJob::current();
  // A thread reads its own share in order, which is fastest, and then helps with the others.
  auto take_shares = [&](std::int64_t own) {
    if (side_job != nullptr) side_job->run_once();
    for (std::int64_t i = 0; i < threads; ++i) shares[(own + i) % threads].take_all(grain, work);
  };
  const auto run = [](std::int64_t own, std::int64_t /*end*/, void* context) {
    (*static_cast<decltype(take_shares)*>(context))(own);
  };
  // The kernels throw nothing but std::bad_alloc.
  if (torch_parallel_for(0, threads, 1, run, &take_shares) != 0)
    fail<BudgetError>("there is no memory left for the kernels of a packed weight");
}

}  // namespace bigtorch::detail
