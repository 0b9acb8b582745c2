#pragma once

// Joins the chunks into which the ranks of a training have cut a tensor.

#include <string>
#include <vector>

#include "formats/formats.h"

namespace bigtorch::detail {

struct TensorChunk {
  /// The index, in the whole tensor, of the chunk's first element.
  Shape start;
  LazyTensor values;
};

/// The tensor that the chunks make up, still in their files. Unless they cover each element exactly
/// once it throws CheckpointError, which begins with `subject`. Several copies of one chunk are
/// read, and count as one if they are equal.
[[nodiscard]] LazyTensor join_chunks(const std::vector<TensorChunk>& chunks, at::ScalarType dtype,
                                     const Shape& sizes, const std::string& subject);

}  // namespace bigtorch::detail
