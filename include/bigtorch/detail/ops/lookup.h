#pragma once

// An op that picks rows of an offloaded weight reads those rows only. It then runs as it is, on a
// small table of them, with its indices renumbered to match.

#include <ATen/ops/where.h>

#include <algorithm>
#include <vector>

#include "bigtorch/detail/ops/gather.h"
#include "bigtorch/detail/ops/general.h"

namespace bigtorch::detail {

/// The indices that an op uses along one dimension of a table.
class PickedRows {
 public:
  /// Whether each index picks its own range of the weight's memory.
  [[nodiscard]] static bool can_pick(const at::Tensor& table, std::int64_t dim,
                                     const at::Tensor& indices) {
    return is_placeholder(table) && table.numel() > 0 && dim >= 0 && dim < table.dim() &&
           (indices.scalar_type() == at::kLong || indices.scalar_type() == at::kInt) &&
           extent(table.sizes(), table.strides()) <= table.size(dim) * table.stride(dim);
  }

  /// With `wraps`, a negative index counts from the end. `picked` has rows to keep in any case.
  PickedRows(const at::Tensor& table, std::int64_t dim, const at::Tensor& indices, bool wraps,
             std::vector<std::int64_t> picked = {})
      : rows_(std::move(picked)) {
    const at::Tensor numbers = with_values(indices).to(at::kCPU, at::kLong, false, /*copy=*/true,
                                                       at::MemoryFormat::Contiguous);
    const std::span all(numbers.data_ptr<std::int64_t>(), numbers.numel());
    const std::int64_t size = table.size(dim);
    for (std::int64_t& row : all) row += wraps && row < 0 && row >= -size ? size : 0;
    rows_.insert(rows_.end(), all.begin(), all.end());
    std::sort(rows_.begin(), rows_.end());
    rows_.erase(std::unique(rows_.begin(), rows_.end()), rows_.end());
    if (!rows_.empty() && (rows_.front() < 0 || rows_.back() >= size)) {
      fail("index ", rows_.front() < 0 ? rows_.front() : rows_.back(), " is out of range for ",
           weight_of(table).label(), ", which has ", size, " rows");
    }
    for (std::int64_t& row : all) row = renumber(row);
    indices_ = numbers.to(table.device(), indices.scalar_type(), /*non_blocking=*/true);
    table_ = gather(table.transpose(0, dim), rows_).transpose(0, dim);
  }

  [[nodiscard]] const at::Tensor& table() const { return table_; }
  [[nodiscard]] const at::Tensor& indices() const { return indices_; }

  [[nodiscard]] std::int64_t renumber(std::int64_t row) const {
    return std::lower_bound(rows_.begin(), rows_.end(), row) - rows_.begin();
  }

  /// The first numbers of renumbered rows. A negative number stands for no row, and stays.
  [[nodiscard]] at::Tensor restore(const at::Tensor& numbers) const {
    const at::Tensor rows = at::tensor(rows_, at::kLong).to(numbers.options());
    return at::where(numbers.lt(0), numbers, rows.index({numbers.clamp_min(0).to(at::kLong)}));
  }

 private:
  std::vector<std::int64_t> rows_;
  at::Tensor table_;
  at::Tensor indices_;
};

/// Rewrites a call whose table is its first argument. Returns false, so that it then runs whole.
inline bool narrow_table(Call& call, std::int64_t dim, std::size_t indices) {
  if (!PickedRows::can_pick(call[0].toTensor(), dim, call[indices].toTensor())) return false;
  const Unintercepted plain;
  const PickedRows picked(call[0].toTensor(), dim, call[indices].toTensor(), /*wraps=*/false);
  call[0] = picked.table();
  call[indices] = picked.indices();
  return false;
}

inline bool handle_embedding(Call& call) { return narrow_table(call, 0, 1); }

inline bool handle_index_select(Call& call) {
  const std::int64_t dim = call[1].toInt();
  return narrow_table(call, dim < 0 ? dim + call[0].toTensor().dim() : dim, 2);
}

/// For indexing by tensors. The first of them picks the rows.
inline bool handle_index(Call& call) {
  const at::Tensor table = call[0].toTensor();
  auto list = call[1].toList().copy();
  std::size_t dim = 0;
  const auto given = [&](std::size_t i) {
    return list.get(i).isTensor() && list.get(i).toTensor().defined();
  };
  while (dim < list.size() && !given(dim)) ++dim;
  const auto axis = static_cast<std::int64_t>(dim);
  if (dim == list.size() || axis >= table.dim()) return false;
  const Unintercepted plain;
  at::Tensor indices = list.get(dim).toTensor();
  if (indices.scalar_type() == at::kBool && indices.sizes() == at::IntArrayRef(table.size(axis)))
    indices = with_values(indices).nonzero().squeeze(1);
  if (!PickedRows::can_pick(table, axis, indices)) return false;
  const PickedRows picked(table, axis, indices, /*wraps=*/true);
  list.set(dim, picked.indices());
  call[0] = picked.table();
  call[1] = list;
  return false;
}

inline bool handle_embedding_bag(Call& call) {
  const at::Tensor table = call[0].toTensor();
  // LibTorch has another kernel for rows with gaps, and the small table would have none.
  if (!PickedRows::can_pick(table, 0, call[1].toTensor()) || table.stride(-1) != 1) return false;
  const Unintercepted plain;
  // An empty bag gives 0 as the index of its maximum, so row 0 must keep its number.
  std::vector<std::int64_t> kept{0};
  c10::IValue* padding = call.argument("padding_idx");
  if (padding != nullptr && padding->isInt())
    kept.push_back(padding->toInt() + (padding->toInt() < 0 ? table.size(0) : 0));
  const PickedRows picked(table, 0, call[1].toTensor(), /*wraps=*/false, kept);
  if (kept.size() > 1) *padding = picked.renumber(kept[1]);
  call[0] = picked.table();
  call[1] = picked.indices();
  constexpr std::int64_t kMaxMode = 2;
  const bool gives_indices = call.argument("mode")->toInt() == kMaxMode;
  run_whole(call, execution_device(call));
  if (gives_indices) call[3] = picked.restore(call[3].toTensor());
  return true;
}

}  // namespace bigtorch::detail
