#pragma once

// Ops that pick rows out of a streamed weight read those rows only.

#include <ATen/ops/_unique.h>

#include <optional>

#include "bigtorch/detail/ops/fetch.h"
#include "bigtorch/detail/ops/op.h"

namespace bigtorch::detail {

/// The tensor that indexes the first dimension of the first argument, if the op has one.
[[nodiscard]] inline at::Tensor row_indices(const Call& call) {
  const std::string& name = call.name();
  if (call.traits().mutates) return {};
  if (name == "embedding") return call[1].toTensor();
  if (name == "embedding_bag") {
    const c10::IValue* padding = call.argument("padding_idx");
    return padding == nullptr || padding->isNone() ? call[1].toTensor() : at::Tensor();
  }
  if (name == "index_select" && call[1].isInt() && call[1].toInt() == 0) return call[2].toTensor();
  if (name == "index" && call[1].isList() && !call[1].toListRef().empty()) {
    const c10::IValue& first = call[1].toListRef()[0];
    return first.isTensor() ? first.toTensor() : at::Tensor();
  }
  return {};
}

inline void set_row_indices(const Call& call, const at::Tensor& indices) {
  if (call.name() != "index") {
    call[call.name() == "index_select" ? 2 : 1] = indices;
    return;
  }
  auto list = call[1].toList().copy();
  list.set(0, indices);
  call[1] = list;
}

/// Replaces the table by the rows that the op picks, and renumbers the indices to match.
inline void narrow_lookup(const Call& call) {
  const at::Tensor indices = row_indices(call);
  if (!indices.defined() ||
      (indices.scalar_type() != at::kLong && indices.scalar_type() != at::kInt))
    return;
  const at::Tensor table = call[0].toTensor();
  const auto* weight = backing_as<Offloaded>(table);
  if (weight == nullptr || table.dim() == 0 || !is_whole(table) ||
      table.sizes() != weight->source->sizes() || table.scalar_type() != weight->visible_dtype()) {
    return;
  }
  const Unintercepted plain;
  at::Tensor picked = (backing_as<Offloaded>(indices) == nullptr ? indices : read_view(indices))
                          .to(at::kCPU, at::kLong);
  if (call.name() == "index") picked = picked.add(picked.lt(0), table.size(0));
  const auto [rows, renumbered] = at::_unique(picked, /*sorted=*/true, /*return_inverse=*/true);
  std::vector<Rows> runs;
  for (const std::int64_t row : std::span(rows.const_data_ptr<std::int64_t>(), rows.numel())) {
    if (row < 0 || row >= table.size(0)) {
      fail("index ", row, " is out of range for ", weight->label(), ", which has ", table.size(0),
           " rows");
    }
    if (runs.empty() || runs.back().end != row) runs.push_back({weight->index, row, row});
    ++runs.back().end;
  }
  call[0] = weight->window ? read_rows(*weight, runs, table.device())
                           : weight->convert(weight->held.index_select(0, rows.to(table.device())));
  set_row_indices(call, renumbered.to(table.device(), indices.scalar_type()));
}

}  // namespace bigtorch::detail
