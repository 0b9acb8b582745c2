#pragma once

#include <algorithm>
#include <functional>
#include <memory>

#include "bigtorch/checkpoint/lazy_tensor.h"
#include "bigtorch/detail/weight/codec.h"

namespace bigtorch::detail {

/// Some of the bytes of a stored weight, such as its codes or its scales.
struct Part {
  /// Where they are: in a file or in memory.
  LazyTensor source;
  /// What they are in memory. A read casts them to it.
  at::ScalarType dtype;

  [[nodiscard]] RowRange all_rows() const { return {0, source.dim() == 0 ? 1 : source.sizes()[0]}; }

  /// Only the whole of a part without dimensions can be taken.
  [[nodiscard]] LazyTensor rows(RowRange rows) const {
    return source.dim() == 0 ? source.unsqueeze(0) : source.narrow(0, rows.begin, rows.size());
  }

  [[nodiscard]] Shape sizes(RowRange rows) const {
    Shape result{rows.size()};
    if (source.dim() > 1) result.append(source.sizes().begin() + 1, source.sizes().end());
    return result;
  }

  [[nodiscard]] std::int64_t bytes(RowRange rows) const {
    return rows.size() * byte_size(source.sizes().slice(source.dim() == 0 ? 0 : 1), dtype);
  }
  [[nodiscard]] std::int64_t bytes() const { return bytes(all_rows()); }

  [[nodiscard]] bool is_in_file() const {
    return source.pieces().empty() || source.pieces()[0].file;
  }

  /// Whether a read into RAM needs a staging buffer on its way.
  [[nodiscard]] bool needs_staging() const {
    return source.nbytes() > 0 &&
           (dtype != source.scalar_type() || (is_in_file() && source.verbatim() == nullptr));
  }
};

/// A weight as it is kept, wherever that is: its parts, and the codec that turns them into values.
/// Its elements, in order, are cut into *rows* of equal length, the least that can be read.
struct StoredWeight {
  Shape sizes{};
  /// The dtype of the values.
  at::ScalarType dtype = at::kFloat;
  std::int64_t row_length = 1;
  c10::SmallVector<Part, 1> parts{};
  /// Null if the one part is the values.
  std::shared_ptr<const Codec> codec{};
  /// Whether the rows run along the last dimension but one, as in a tensor after `transpose(-1,
  /// -2)`. Only a packed weight can be so.
  bool is_transposed = false;

  /// The values of `source` as they are, or cast as they are read. A row is one index of the first
  /// dimension.
  [[nodiscard]] static StoredWeight plain(const LazyTensor& source, at::ScalarType dtype) {
    const at::IntArrayRef sizes = source.sizes();
    StoredWeight weight{{sizes.begin(), sizes.end()}, dtype};
    if (!sizes.empty()) weight.row_length = c10::multiply_integers(sizes.slice(1));
    weight.parts.push_back({source, dtype});
    return weight;
  }

  [[nodiscard]] bool is_packed() const { return codec && !codec->format().empty(); }

  /// The strides of its values, if the rows lie one after another.
  [[nodiscard]] Shape strides() const {
    Shape result = dense_strides(sizes);
    if (is_transposed) {
      result[result.size() - 2] = 1;
      result.back() = row_length;
    }
    return result;
  }

  [[nodiscard]] RowRange all_rows() const {
    return {0, row_length == 0 ? 0 : c10::multiply_integers(sizes) / row_length};
  }

  [[nodiscard]] RowRange rows_needed(std::size_t part, RowRange rows) const {
    return codec ? codec->rows_needed(part, rows) : rows;
  }

  /// Some of the rows that are in memory, without a copy.
  [[nodiscard]] StoredRows narrow(const StoredRows& stored, RowRange rows) const {
    if (rows == stored.rows) return stored;
    if (codec) return codec->narrow(stored, rows);
    return {rows, {stored.parts[0].narrow(0, rows.begin - stored.rows.begin, rows.size())}};
  }

  /// The size of one row of values.
  [[nodiscard]] std::int64_t row_bytes() const { return row_length * dtype_byte_size(dtype); }

  /// The stored size of some rows, or of all.
  [[nodiscard]] std::int64_t bytes(RowRange rows) const {
    std::int64_t sum = 0;
    for (std::size_t i = 0; i < parts.size(); ++i) sum += parts[i].bytes(rows_needed(i, rows));
    return sum;
  }
  [[nodiscard]] std::int64_t bytes() const { return bytes(all_rows()); }

  [[nodiscard]] bool is_in_file() const {
    return std::all_of(parts.begin(), parts.end(), std::mem_fn(&Part::is_in_file));
  }
};

/// The same weight with rows that are short enough to read, or to decode, one at a time. A stack of
/// experts would otherwise have one row for each expert.
[[nodiscard]] inline StoredWeight with_short_rows(StoredWeight weight) {
  constexpr std::int64_t kLongRow = 1 << 15;
  LazyTensor& source = weight.parts[0].source;
  while (!weight.is_packed() && weight.row_length > kLongRow && source.dim() > 2) {
    weight.row_length /= source.sizes()[1];
    source = source.merge_first_dims();
  }
  return weight;
}

using StoredPtr = std::shared_ptr<const StoredWeight>;

}  // namespace bigtorch::detail
