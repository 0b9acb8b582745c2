#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

#include "bigtorch/dtype.h"

namespace bigtorch::detail {

using Shape = c10::SmallVector<std::int64_t, 4>;

[[nodiscard]] inline std::int64_t byte_size(at::IntArrayRef sizes, at::ScalarType dtype) {
  return c10::multiply_integers(sizes) * dtype_byte_size(dtype);
}

[[nodiscard]] inline Shape dense_strides(at::IntArrayRef sizes) {
  Shape strides(sizes.size(), 1);
  for (auto dim = sizes.size(); dim > 1; --dim) {
    strides[dim - 2] = strides[dim - 1] * std::max<std::int64_t>(sizes[dim - 1], 1);
  }
  return strides;
}

[[nodiscard]] inline bool is_dense(at::IntArrayRef sizes, at::IntArrayRef strides) {
  const Shape dense = dense_strides(sizes);
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] > 1 && strides[dim] != dense[dim]) return false;
  }
  return true;
}

/// Elements from the first that a view touches to the last.
[[nodiscard]] inline std::int64_t extent(at::IntArrayRef sizes, at::IntArrayRef strides) {
  std::int64_t result = 1;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 0) return 0;
    result += (sizes[dim] - 1) * strides[dim];
  }
  return result;
}

/// How to cut a view into slices along the dimension of the largest stride.
struct Cut {
  std::int64_t dim = 0;
  /// The length of a slice. It spans at most the limit, unless it is 1.
  std::int64_t step = 1;
};

/// For a view of rank 1 or more. `limit` counts elements.
[[nodiscard]] inline Cut cut_to_fit(at::IntArrayRef sizes, at::IntArrayRef strides,
                                    std::int64_t limit) {
  const auto reach = [&](std::int64_t d) { return sizes[d] > 1 ? strides[d] : -1; };
  std::int64_t dim = 0;
  for (std::int64_t d = 1; d < std::ssize(sizes); ++d) dim = reach(d) > reach(dim) ? d : dim;
  const std::int64_t slice = extent(sizes, strides) - (sizes[dim] - 1) * strides[dim];
  if (slice > limit) return {dim, 1};
  return {dim, strides[dim] == 0 ? sizes[dim] : (limit - slice) / strides[dim] + 1};
}

/// Elements that a layout spans, or nothing if it is malformed or past 2^47.
[[nodiscard]] inline std::optional<std::int64_t> checked_extent(at::IntArrayRef sizes,
                                                                at::IntArrayRef strides) {
  if (sizes.size() != strides.size()) return std::nullopt;
  double count = 1;
  double span = 1;
  for (std::size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] < 0 || strides[d] < 0) return std::nullopt;
    count *= std::max(static_cast<double>(sizes[d]), 1.0);
    span += static_cast<double>(sizes[d]) * static_cast<double>(strides[d]);
  }
  return count <= 0x1p47 && span <= 0x1p49 ? std::optional(extent(sizes, strides)) : std::nullopt;
}

[[nodiscard]] inline bool same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.scalar_type() == b.scalar_type() && a.storage_offset() == b.storage_offset() &&
         a.sizes() == b.sizes() && a.strides() == b.strides();
}

/// The first byte of its storage that a tensor touches, and the byte after the last.
[[nodiscard]] inline std::pair<std::int64_t, std::int64_t> byte_range(const at::Tensor& tensor) {
  const std::int64_t begin = tensor.storage_offset() * tensor.element_size();
  return {begin, begin + extent(tensor.sizes(), tensor.strides()) * tensor.element_size()};
}

/// Whether a tensor shows each byte of its storage once, in any order.
[[nodiscard]] inline bool covers_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

/// Unlike Tensor::is_alias_of, this does not ask for the data pointers.
[[nodiscard]] inline bool shares_storage(const at::Tensor& a, const at::Tensor& b) {
  return a.has_storage() && b.has_storage() &&
         a.storage().unsafeGetStorageImpl() == b.storage().unsafeGetStorageImpl();
}

/// A tie is the same storage seen in the same way.
[[nodiscard]] inline bool is_tied(const at::Tensor& a, const at::Tensor& b) {
  return shares_storage(a, b) && same_view(a, b);
}

}  // namespace bigtorch::detail
