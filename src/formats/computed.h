#pragma once

// Tensors that are in no file as they are, and whose rows are computed from others at each read.

#include <functional>

#include "bigtorch/checkpoint/lazy_tensor.h"
#include "bigtorch/detail/weight/codec.h"

namespace bigtorch::detail {

/// So few elements that all the readers' temporary memory is small.
inline constexpr std::int64_t kComputedAtOnce = 1 << 14;

/// Reads a small tensor on this thread.
[[nodiscard]] at::Tensor read_here(const LazyTensor& tensor);

/// Reads some rows on this thread. A tensor without dimensions is one row.
[[nodiscard]] at::Tensor read_rows_here(const LazyTensor& tensor, RowRange rows);

/// A tensor whose rows come from `compute`, which any thread may call. Errors name the file of
/// `origin`. Neither tensor may be empty.
[[nodiscard]] LazyTensor computed_tensor(const LazyTensor& origin, at::ScalarType dtype,
                                         at::IntArrayRef sizes,
                                         std::function<at::Tensor(RowRange)> compute);

using ComputeTile = std::function<at::Tensor(RowRange rows, RowRange columns)>;

/// The same for a matrix that is computed many rows and a few columns at a time, as suits a
/// transposition.
[[nodiscard]] LazyTensor computed_in_tiles(const LazyTensor& origin, at::ScalarType dtype,
                                           std::int64_t rows, std::int64_t columns,
                                           ComputeTile compute);

}  // namespace bigtorch::detail
