#pragma once

// Runs the CPU kernels on tensors, and on LibTorch's threads.

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <atomic>

#include "bigtorch/detail/core/cast.h"
#include "kernels/cpu.h"

namespace bigtorch::detail {

/// A kernels::ParallelFor. at::parallel_for is inline, so it would need this library to be built
/// with the very OpenMP runtime that LibTorch has. This entry is compiled into LibTorch.
inline void on_torch_threads(std::int64_t count, std::int64_t grain,
                             const kernels::RangeWork& work) {
  if (count <= grain) return work(0, count);
  // A thread takes a share of what is left each time, so one that is held up delays the end little.
  const std::int64_t threads =
      std::min<std::int64_t>(at::get_num_threads(), (count - 1) / grain + 1);
  std::atomic<std::int64_t> next = 0;
  auto take_ranges = [&] {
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

/// Codec::multiply on the CPU, for any kind of rows in kernels/rows.h.
template <class Rows>
[[nodiscard]] at::Tensor multiply_on_cpu(const at::Tensor& input, const Rows& rows) {
  const at::ScalarType dtype = input.scalar_type();
  if (dtype != at::kFloat && dtype != at::kBFloat16 && dtype != at::kHalf) return {};
  const at::Tensor values = with_dtype(input, at::kFloat).contiguous();
  const at::Tensor out = at::empty({input.size(0), rows.count}, at::kFloat);
  const bool done = kernels::multiply(rows, values.const_data_ptr<float>(), input.size(0),
                                      out.data_ptr<float>(), on_torch_threads);
  return done ? with_dtype(out, dtype) : at::Tensor();
}

}  // namespace bigtorch::detail
