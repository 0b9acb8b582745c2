#pragma once

// Note [Packed tensors]
// A checkpoint lists a quantised tensor as an ordinary fp32 LazyTensor over a DecodedSource. Rules,
// saving and every other reader therefore get values without knowing about quantisation. Only this
// file looks behind the source, so that a model can keep the weight packed. That works as long as
// the rules have left its rows whole.

#include <numeric>
#include <optional>
#include <vector>

#include "bigtorch/detail/weight/decoded_source.h"
#include "bigtorch/detail/weight/joined_codec.h"

namespace bigtorch::detail {

/// Appends the runs of rows that a piece puts into a tensor with these strides. Returns false if
/// the piece is not whole rows of a packed weight, or if the runs are too many to keep track of.
[[nodiscard]] inline bool add_row_runs(const Piece& piece, at::IntArrayRef target_strides,
                                       std::vector<RowRun>& runs) {
  constexpr std::size_t kMostRuns = 4096;
  const auto* source = dynamic_cast<const DecodedSource*>(piece.file.get());
  if (source == nullptr || !source->weight().is_packed() || runs.size() == kMostRuns) return false;
  const StoredWeight& from = source->weight();
  if (is_dense(piece.sizes, piece.strides) && is_dense(piece.sizes, target_strides)) {
    const std::int64_t count = c10::multiply_integers(piece.sizes);
    const std::int64_t target = std::inner_product(target_strides.begin(), target_strides.end(),
                                                   piece.start_index.begin(), std::int64_t{0});
    const std::int64_t first = piece.offset / from.row_bytes();
    runs.push_back({&from, {first, first + count / from.row_length}, target / from.row_length});
    return piece.offset % from.row_bytes() == 0 && count % from.row_length == 0 &&
           target % from.row_length == 0 && from.row_length == runs[0].from->row_length;
  }
  std::size_t dim = 0;
  while (piece.sizes[dim] == 1) ++dim;
  for (std::int64_t index = 0; index < piece.sizes[dim]; ++index) {
    Piece slice = piece;
    slice.narrow(dim, index, 1, from.dtype);
    if (!add_row_runs(slice, target_strides, runs)) return false;
  }
  return true;
}

/// The stored form of a tensor whose values all come from whole rows of packed weights.
[[nodiscard]] inline std::optional<StoredWeight> packed_rows(const LazyTensor& tensor) {
  std::vector<RowRun> runs;
  const Shape strides = dense_strides(tensor.sizes());
  for (const Piece& piece : tensor.pieces()) {
    if (!add_row_runs(piece, strides, runs)) return std::nullopt;
  }
  if (runs.empty() || runs[0].from->row_length != tensor.sizes().back()) return std::nullopt;
  std::sort(runs.begin(), runs.end(), [](const RowRun& a, const RowRun& b) {
    return a.first_target_row < b.first_target_row;
  });
  StoredWeight weight = *runs[0].from;
  weight.sizes.assign(tensor.sizes().begin(), tensor.sizes().end());
  weight.is_transposed = false;
  if (runs.size() == 1 && runs[0].rows == runs[0].from->all_rows()) return weight;
  const auto is_alike = [&](const RowRun& run) { return run.from->codec == weight.codec; };
  if (weight.codec->rows_stand_alone() && std::all_of(runs.begin(), runs.end(), is_alike)) {
    for (std::size_t i = 0; i < weight.parts.size(); ++i) {
      std::vector<LazyTensor> rows;
      rows.reserve(runs.size());
      for (const RowRun& run : runs) rows.push_back(run.from->parts[i].rows(run.rows));
      weight.parts[i].source = LazyTensor::cat(rows, 0);
    }
    return weight;
  }
  const auto codec = std::make_shared<JoinedCodec>();
  weight.parts.clear();
  for (const RowRun& run : runs) codec->append(run, weight.parts);
  weight.codec = codec;
  return weight;
}

/// The same, and also for a tensor that its scheme stores transposed.
[[nodiscard]] inline std::optional<StoredWeight> packed_weight(const LazyTensor& tensor) {
  std::optional<StoredWeight> weight = packed_rows(tensor);
  if (weight || tensor.pieces().empty()) return weight;
  const auto* source = dynamic_cast<const DecodedSource*>(tensor.pieces()[0].file.get());
  if (source == nullptr || !source->weight().is_transposed) return std::nullopt;
  weight = packed_rows(tensor.transpose(-1, -2));
  if (!weight) return std::nullopt;
  weight->sizes.assign(tensor.sizes().begin(), tensor.sizes().end());
  weight->is_transposed = true;
  return weight;
}

/// The entry for kCodecs.
[[nodiscard]] inline std::optional<StoredWeight> store_packed(const LazyTensor& source,
                                                              at::ScalarType dtype,
                                                              const std::string& name) {
  std::optional<StoredWeight> weight = packed_weight(source);
  if (!weight || !c10::isFloatingType(dtype)) return std::nullopt;
  return cast_at_use(std::move(*weight), dtype, name);
}

}  // namespace bigtorch::detail
