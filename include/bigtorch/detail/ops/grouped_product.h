#pragma once

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include "bigtorch/detail/core/cast.h"
#include "bigtorch/detail/ops/autocast.h"

namespace bigtorch::detail {

/// Starts to read all the chosen experts at once, since a disk needs many reads to reach its rate.
/// The stacks that follow in the same module will be asked for the same experts. It moves the
/// resident experts to the front, so that they are multiplied while the others are read.
inline void expect_experts(const at::Tensor& experts, std::vector<std::int64_t>& chosen) {
  if (!is_placeholder(experts) || weight_of(experts).streamed == nullptr || experts.numel() == 0)
    return;
  const Offloaded& weight = weight_of(experts);
  // A rank reads only its share of each.
  if (weight.shares) return;
  const StreamedWeight& first = *weight.streamed;
  std::vector<WeightRows> coming;
  coming.reserve(2 * chosen.size());
  for (const std::int64_t expert : chosen)
    coming.push_back({&first, weight.rows_of(experts[expert])});
  const auto& all = first.model->weights;
  auto next =
      std::ranges::upper_bound(all, first.cost.node, {}, [](auto& w) { return w.cost.node; });
  for (; next != all.end() && next->cost.module == first.cost.module; ++next) {
    if (!next->cost.by_row || next->device != first.device ||
        next->stored.sizes[0] != experts.size(0))
      continue;
    for (const std::int64_t expert : chosen) coming.push_back(WeightRows::expert_of(*next, expert));
  }
  const auto steady = weight.pool->hold_steady();
  weight.place->window.expect(coming);
  std::vector<bool> is_resident(experts.size(0));
  for (std::size_t i = 0; i < chosen.size(); ++i)
    is_resident[chosen[i]] = weight.place->residents.has(coming[i]);
  std::stable_partition(chosen.begin(), chosen.end(),
                        [&](std::int64_t expert) { return is_resident[expert]; });
}

/// Multiplies tokens that are sorted by expert with the stacked experts. `offsets` has the end of
/// each expert's tokens. An expert without tokens is not read.
[[nodiscard]] inline at::Tensor grouped_product(const at::Tensor& tokens, const at::Tensor& experts,
                                                const at::Tensor& offsets) {
  const at::Tensor ends = offsets.to(at::kCPU, at::kLong).contiguous();
  std::vector<RowRange> rows;
  std::vector<std::int64_t> chosen;
  std::int64_t begin = 0;
  for (const std::int64_t end : c10::ArrayRef(ends.const_data_ptr<std::int64_t>(), ends.numel())) {
    if (end < begin || end > tokens.size(0))
      fail("the offsets of a grouped product must rise from 0 to at most ", tokens.size(0));
    if (end > begin) chosen.push_back(std::ssize(rows));
    rows.push_back({std::exchange(begin, end), end});
  }
  expect_experts(experts, chosen);
  std::vector<at::Tensor> results(rows.size());
  for (const std::int64_t expert : chosen)
    results[expert] = tokens.slice(0, rows[expert].begin, rows[expert].end).mm(experts[expert]);
  std::erase_if(results, [](const at::Tensor& result) { return !result.defined(); });
  if (begin < tokens.size(0) || results.empty()) {
    results.push_back(at::zeros({tokens.size(0) - begin, experts.size(2)},
                                tokens.options().device(experts.device())));
  }
  return with_dtype(at::cat(results), tokens.scalar_type());
}

/// For `_grouped_mm` of tokens and stacked experts.
inline bool handle_grouped_mm(Call& call) {
  apply_autocast(call);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::Tensor tokens = call[0].toTensor();
  const at::Tensor experts = call[1].toTensor();
  const at::Tensor offsets = call[2].isTensor() ? call[2].toTensor() : at::Tensor();
  const bool has_bias = call[3].isTensor() && call[3].toTensor().defined();
  const bool usual = is_placeholder(experts) && experts.dim() == 3 && tokens.dim() == 2 &&
                     tokens.size(1) == experts.size(1) && offsets.defined() &&
                     offsets.scalar_type() == at::kInt &&
                     offsets.sizes() == at::IntArrayRef(experts.size(0)) && !has_bias &&
                     (call[4].isNone() || call[4].toScalarType() == tokens.scalar_type());
  if (!usual) return false;
  call.finish({grouped_product(tokens, experts, offsets)});
  return true;
}

}  // namespace bigtorch::detail
