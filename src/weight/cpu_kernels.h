#pragma once

// Runs the CPU kernels on tensors, and on LibTorch's threads.

#include <ATen/ops/empty.h>
#include <torch/csrc/stable/c/shim.h>

#include "bigtorch/error.h"
#include "kernels/cpu.h"

namespace bigtorch::detail {

/// A kernels::ParallelFor. at::parallel_for is inline, so it would need this library to be built
/// with the very OpenMP runtime that LibTorch has. This entry is compiled into LibTorch.
inline void on_torch_threads(std::int64_t count, std::int64_t grain,
                             const kernels::RangeWork& work) {
  if (count <= grain) return work(0, count);
  const auto run = [](std::int64_t begin, std::int64_t end, void* context) {
    (*static_cast<const kernels::RangeWork*>(context))(begin, end);
  };
  // The kernels throw nothing but std::bad_alloc.
  if (torch_parallel_for(0, count, grain, run, const_cast<kernels::RangeWork*>(&work)) != 0)
    fail<BudgetError>("there is no memory left for the kernels of a packed weight");
}

/// Codec::multiply on the CPU, for any kind of rows in kernels/rows.h.
template <class Rows>
[[nodiscard]] at::Tensor multiply_on_cpu(const at::Tensor& input, const Rows& rows) {
  const at::ScalarType dtype = input.scalar_type();
  if (dtype != at::kFloat && dtype != at::kBFloat16 && dtype != at::kHalf) return {};
  const at::Tensor values = input.to(at::kFloat).contiguous();
  const at::Tensor out = at::empty({input.size(0), rows.count}, at::kFloat);
  const bool done = kernels::multiply(rows, values.const_data_ptr<float>(), input.size(0),
                                      out.data_ptr<float>(), on_torch_threads);
  return done ? out.to(dtype) : at::Tensor();
}

}  // namespace bigtorch::detail
