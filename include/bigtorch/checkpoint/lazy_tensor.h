#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "bigtorch/detail/core/api.h"
#include "bigtorch/detail/core/geometry.h"
#include "bigtorch/detail/core/torch_internals.h"
#include "bigtorch/detail/io/file.h"
#include "bigtorch/detail/weight/composite.h"
#include "bigtorch/ordered_map.h"

namespace bigtorch {
namespace detail {

/// A strided block of elements in a file or in memory, and its place in a LazyTensor.
struct Piece {
  /// One of these two holds the data.
  std::shared_ptr<const ByteSource> file{};
  at::Tensor memory{};
  /// Bytes from the start of the file or of the storage.
  std::int64_t offset = 0;
  Shape sizes{};
  Shape strides{};
  bool big_endian = false;
  Shape start_index{};
  CompositePart part{};

  [[nodiscard]] at::Tensor view_of_memory() const {
    return view_of(memory.storage(), memory.scalar_type(), sizes, strides,
                   offset / memory.element_size());
  }

  void narrow(std::size_t dim, std::int64_t start, std::int64_t length, at::ScalarType dtype) {
    offset += start * strides[dim] * dtype_byte_size(dtype);
    start_index[dim] += start;
    sizes[dim] = length;
  }
};

}  // namespace detail

/// A tensor that has not been read. Slicing, transposing and joining it read nothing either.
class LazyTensor {
 public:
  /// For the library's own use.
  LazyTensor(at::ScalarType dtype, detail::Piece piece) : dtype_(dtype), sizes_(piece.sizes) {
    if (piece.strides.empty()) piece.strides = detail::dense_strides(sizes_);
    piece.start_index.assign(sizes_.size(), 0);
    const auto pieces = std::make_shared<std::vector<detail::Piece>>();
    if (nbytes() > 0) pieces->push_back(std::move(piece));
    pieces_ = pieces;
  }

  /// Refers to the tensor's data without copying it.
  explicit LazyTensor(const at::Tensor& tensor)
      : LazyTensor(tensor.scalar_type(), piece_of(tensor)) {}

  /// The dtype of the values.
  [[nodiscard]] at::ScalarType scalar_type() const { return dtype_; }
  /// The shape.
  [[nodiscard]] at::IntArrayRef sizes() const { return sizes_; }
  /// The number of dimensions.
  [[nodiscard]] std::int64_t dim() const { return std::ssize(sizes_); }
  /// The size of the tensor that read() returns. For a quantised tensor, packing_of gives the
  /// stored size.
  [[nodiscard]] std::int64_t nbytes() const { return detail::byte_size(sizes_, dtype_); }
  /// For the library's own use.
  [[nodiscard]] const std::vector<detail::Piece>& pieces() const {
    static const std::vector<detail::Piece> none;
    return pieces_ ? *pieces_ : none;
  }

  /// Reads the values into a contiguous CPU tensor. Throws if a finite value overflows `dtype`.
  [[nodiscard]] BIGTORCH_API at::Tensor read(
      std::optional<at::ScalarType> dtype = std::nullopt) const;

  /// Takes `length` indices from `start` along `dim`, as Tensor::narrow does.
  [[nodiscard]] LazyTensor narrow(std::int64_t dim, std::int64_t start, std::int64_t length) const {
    const std::size_t axis = wrap(dim, sizes_.size());
    if (start < 0 || length < 0 || length > sizes_[axis] - start) {
      detail::fail("cannot take ", length, " from ", start, " along dimension ", dim, " of shape ",
                   sizes());
    }
    if (length == sizes_[axis]) return *this;
    LazyTensor result(sizes_, dtype_);
    result.sizes_[axis] = length;
    auto& parts = result.own_pieces();
    for (const auto& piece : pieces()) {
      const std::int64_t first = std::max(start, piece.start_index[axis]);
      const std::int64_t end =
          std::min(start + length, piece.start_index[axis] + piece.sizes[axis]);
      if (first >= end) continue;
      auto& part = parts.emplace_back(piece);
      part.narrow(axis, first - piece.start_index[axis], end - first, dtype_);
      part.start_index[axis] -= start;
    }
    return result;
  }

  /// Swaps two dimensions.
  [[nodiscard]] LazyTensor transpose(std::int64_t dim0, std::int64_t dim1) const {
    const std::size_t a = wrap(dim0, sizes_.size());
    const std::size_t b = wrap(dim1, sizes_.size());
    LazyTensor result = *this;
    std::swap(result.sizes_[a], result.sizes_[b]);
    for (auto& piece : result.own_pieces()) {
      for (auto* shape : {&piece.sizes, &piece.strides, &piece.start_index}) {
        std::swap((*shape)[a], (*shape)[b]);
      }
    }
    return result;
  }

  /// Inserts a dimension of size 1 at `dim`.
  [[nodiscard]] LazyTensor unsqueeze(std::int64_t dim) const {
    const std::size_t axis = wrap(dim, sizes_.size() + 1);
    LazyTensor result = *this;
    result.sizes_.insert(result.sizes_.begin() + axis, 1);
    for (auto& piece : result.own_pieces()) {
      piece.sizes.insert(piece.sizes.begin() + axis, 1);
      piece.strides.insert(piece.strides.begin() + axis, 1);
      piece.start_index.insert(piece.start_index.begin() + axis, 0);
    }
    return result;
  }

  /// Merges the first two dimensions into one, as `flatten(0, 1)` does.
  [[nodiscard]] LazyTensor merge_first_dims() const {
    const std::int64_t inner = sizes_[wrap(1, sizes_.size())];
    LazyTensor result(detail::Shape(sizes_.begin() + 1, sizes_.end()), dtype_);
    result.sizes_[0] *= sizes_[0];
    auto& merged = result.own_pieces();
    for (detail::Piece piece : pieces()) {
      const bool even = piece.sizes[1] == inner && piece.strides[0] == inner * piece.strides[1];
      const std::int64_t count = even ? 1 : piece.sizes[0];
      const std::int64_t step = piece.strides[0] * dtype_byte_size(dtype_);
      piece.start_index[1] += piece.start_index[0] * inner;
      piece.sizes[1] *= piece.sizes[0] / count;
      for (auto* shape : {&piece.sizes, &piece.strides, &piece.start_index})
        shape->erase(shape->begin());
      for (std::int64_t i = 0; i < count; ++i, piece.offset += step, piece.start_index[0] += inner)
        merged.push_back(piece);
    }
    return result;
  }

  /// Joins tensors along `dim`. Throws Error if their dtypes or their other sizes differ.
  [[nodiscard]] static LazyTensor cat(const std::vector<LazyTensor>& parts, std::int64_t dim) {
    if (parts.empty()) detail::fail("there is nothing to concatenate");
    const std::size_t axis = wrap(dim, parts[0].sizes_.size());
    LazyTensor result(parts[0].sizes_, parts[0].dtype_);
    result.sizes_[axis] = 0;
    auto& joined = result.own_pieces();
    for (const auto& part : parts) {
      detail::Shape others = part.sizes_;
      if (axis < others.size()) others[axis] = result.sizes_[axis];
      if (others != result.sizes_ || part.dtype_ != result.dtype_) {
        detail::fail("cannot join ", dtype_name(part.dtype_), part.sizes(), " to ",
                     dtype_name(result.dtype_), parts[0].sizes(), " along dimension ", dim);
      }
      for (const auto& piece : part.pieces()) {
        joined.emplace_back(piece).start_index[axis] += result.sizes_[axis];
      }
      result.sizes_[axis] += part.sizes_[axis];
    }
    return result;
  }

  /// For the library's own use: the tensor that these pieces cover, with no gap or overlap.
  [[nodiscard]] static LazyTensor from_pieces(at::ScalarType dtype, detail::Shape sizes,
                                              std::vector<detail::Piece> pieces) {
    LazyTensor result(std::move(sizes), dtype);
    result.own_pieces() = std::move(pieces);
    return result;
  }

  /// For the library's own use: records that this tensor is only a part of some weight.
  void mark_as(const detail::CompositePart& part) {
    for (auto& piece : own_pieces()) {
      if (!piece.part.weight) piece.part = part;
    }
  }

  /// For the library's own use: the one run of a file that holds this tensor just as memory would,
  /// or null.
  [[nodiscard]] const detail::Piece* verbatim() const {
    if (pieces().size() != 1) return nullptr;
    const detail::Piece& piece = pieces()[0];
    const bool plain =
        piece.file && !piece.big_endian && detail::is_dense(piece.sizes, piece.strides);
    return plain ? &piece : nullptr;
  }

  /// The tensor in memory that this one refers to, or an undefined one.
  [[nodiscard]] at::Tensor in_memory() const {
    if (pieces().size() != 1 || pieces()[0].file) return {};
    return pieces()[0].view_of_memory();
  }

  /// Whether both are the very same stored bytes.
  [[nodiscard]] bool is_same(const LazyTensor& other) const {
    const auto same = [](const detail::Piece& a, const detail::Piece& b) {
      return a.file && a.file == b.file && a.offset == b.offset && a.sizes == b.sizes &&
             a.strides == b.strides && a.start_index == b.start_index;
    };
    return dtype_ == other.dtype_ && sizes_ == other.sizes_ &&
           std::ranges::equal(pieces(), other.pieces(), same);
  }

 private:
  LazyTensor(detail::Shape sizes, at::ScalarType dtype) : dtype_(dtype), sizes_(std::move(sizes)) {}

  /// Stops sharing the pieces, so that the caller may change them.
  std::vector<detail::Piece>& own_pieces() {
    const auto own = std::make_shared<std::vector<detail::Piece>>(pieces());
    pieces_ = own;
    return *own;
  }

  static detail::Piece piece_of(const at::Tensor& tensor) {
    if (tensor.is_conj() || tensor.is_neg()) return piece_of(tensor.resolve_conj().resolve_neg());
    // A handle of its own, since a load may point the caller's at other data.
    return {.memory = detail::view_like(tensor, tensor.storage()),
            .offset = tensor.storage_offset() * tensor.element_size(),
            .sizes = {tensor.sizes().begin(), tensor.sizes().end()},
            .strides = {tensor.strides().begin(), tensor.strides().end()}};
  }

  static std::size_t wrap(std::int64_t dim, std::size_t rank) {
    const auto count = static_cast<std::int64_t>(rank);
    if (dim < -count || dim >= count) detail::fail("there is no dimension ", dim, " in ", rank);
    return (dim + count) % count;
  }

  at::ScalarType dtype_;
  detail::Shape sizes_;
  /// Copies share these, since a load keeps several of each tensor.
  std::shared_ptr<const std::vector<detail::Piece>> pieces_;
};

/// Tensors that have not been read, by name.
using LazyTensors = OrderedMap<std::string, LazyTensor>;

namespace detail {

/// Visits consecutive runs of the tensor's elements, each at most `bytes` unless one element is
/// larger. `visit` gets a function that cuts the run out of any tensor of this shape.
template <class Visit>
void for_each_slab(at::IntArrayRef sizes, at::ScalarType dtype, std::int64_t bytes,
                   const Visit& visit) {
  if (byte_size(sizes, dtype) == 0) return;
  // Dimensions before `dim` go one index at a time, `dim` in steps, and the rest whole.
  std::size_t dim = 0;
  while (dim + 1 < sizes.size() && byte_size(sizes.slice(dim + 1), dtype) > bytes) ++dim;
  if (sizes.empty()) return visit([](auto tensor) { return tensor; });
  const std::int64_t step =
      std::max<std::int64_t>(bytes / byte_size(sizes.slice(dim + 1), dtype), 1);
  for (std::int64_t outer = 0; outer < c10::multiply_integers(sizes.slice(0, dim)); ++outer) {
    for (std::int64_t start = 0; start < sizes[dim]; start += step) {
      visit([&](auto tensor) {
        std::int64_t rest = outer;
        for (auto d = static_cast<std::int64_t>(dim) - 1; d >= 0; rest /= sizes[d--]) {
          tensor = tensor.narrow(d, rest % sizes[d], 1);
        }
        return tensor.narrow(static_cast<std::int64_t>(dim), start,
                             std::min(step, sizes[dim] - start));
      });
    }
  }
}

}  // namespace detail
}  // namespace bigtorch
