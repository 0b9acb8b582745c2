#include "formats/distributed/chunks.h"

#include <map>

#include "bigtorch/detail/io/same_values.h"

namespace bigtorch::detail {
namespace {

/// Counts how many chunks cover each element, in time that depends only on the number of chunks.
///
/// The count is kept as its differences along every dimension, and those are zero everywhere but at
/// the chunks' corners. It starts at -1 for the whole tensor, so an exact cover leaves only zeros.
class CoverCount {
 public:
  CoverCount(const Shape& sizes, const std::string& subject)
      : sizes_(sizes), strides_(dense_strides(sizes)), subject_(subject) {
    if (c10::multiply_integers(sizes) > 0) differences_[0] = -1;
  }

  void add(const Shape& start, at::IntArrayRef lengths) {
    constexpr std::size_t kMostCutDims = 6;
    std::vector<std::pair<std::int64_t, int>> corners{{0, 1}};
    for (std::size_t dim = 0; dim < sizes_.size(); ++dim) {
      for (auto& corner : corners) corner.first += start[dim] * strides_[dim];
      // A corner beyond the tensor's edge changes no element's count.
      if (start[dim] + lengths[dim] == sizes_[dim]) continue;
      const std::size_t count = corners.size();
      if (count == std::size_t{1} << kMostCutDims)
        fail<CheckpointError>(subject_, " is cut along more than ", kMostCutDims, " dimensions");
      for (std::size_t i = 0; i < count; ++i)
        corners.emplace_back(corners[i].first + lengths[dim] * strides_[dim], -corners[i].second);
    }
    for (const auto& [element, sign] : corners) differences_[element] += sign;
  }

  /// The first difference that is not zero is the count of its own element.
  void require_exact() const {
    for (const auto& [element, excess] : differences_) {
      if (excess == 0) continue;
      Shape index;
      for (std::size_t dim = 0; dim < sizes_.size(); ++dim)
        index.push_back(element / strides_[dim] % sizes_[dim]);
      fail<CheckpointError>(
          subject_, excess < 0 ? " lacks a rank's chunk" : " has chunks that overlap", " at ",
          at::IntArrayRef(index), " of its shape ", at::IntArrayRef(sizes_));
    }
  }

 private:
  const Shape& sizes_;
  Shape strides_;
  const std::string& subject_;
  /// By the element's position in row-major order.
  std::map<std::int64_t, std::int64_t> differences_;
};

bool lies_within(const TensorChunk& chunk, const Shape& sizes) {
  if (chunk.start.size() != sizes.size() || chunk.values.sizes().size() != sizes.size())
    return false;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (chunk.start[dim] < 0 || chunk.start[dim] > sizes[dim] - chunk.values.sizes()[dim])
      return false;
  }
  return true;
}

}  // namespace

LazyTensor join_chunks(const std::vector<TensorChunk>& chunks, at::ScalarType dtype,
                       const Shape& sizes, const std::string& subject) {
  CoverCount cover(sizes, subject);
  std::map<Shape, const LazyTensor*> by_start;
  std::vector<Piece> pieces;
  for (const TensorChunk& chunk : chunks) {
    const LazyTensor& values = chunk.values;
    // A rank gets an empty chunk of a tensor that has fewer rows than there are ranks.
    if (values.nbytes() == 0) continue;
    if (values.scalar_type() != dtype || !lies_within(chunk, sizes)) {
      fail<CheckpointError>(subject, " is ", dtype_name(dtype), at::IntArrayRef(sizes),
                            ", but has a chunk of ", dtype_name(values.scalar_type()),
                            values.sizes(), " at ", at::IntArrayRef(chunk.start));
    }
    const auto [first, is_new] = by_start.try_emplace(chunk.start, &values);
    if (!is_new && first->second->sizes() == values.sizes()) {
      if (same_values(*first->second, values)) continue;
      fail<CheckpointError>(subject, " was saved by several ranks, with different values");
    }
    cover.add(chunk.start, values.sizes());
    for (Piece piece : values.pieces()) {
      for (std::size_t dim = 0; dim < sizes.size(); ++dim)
        piece.start_index[dim] += chunk.start[dim];
      pieces.push_back(std::move(piece));
    }
  }
  cover.require_exact();
  return LazyTensor::from_pieces(dtype, sizes, std::move(pieces));
}

}  // namespace bigtorch::detail
