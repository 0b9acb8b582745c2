#pragma once

#include <memory>
#include <optional>

#include "bigtorch/detail/weight/decoded_source.h"
#include "bigtorch/detail/weight/hollow.h"
#include "bigtorch/detail/weight/layout.h"
#include "bigtorch/detail/weight/shares.h"

namespace bigtorch::detail {

/// What a tensor is to hold once a load or a dispatch ends.
struct PendingWeight {
  /// Plain or packed, with the dimensions in the tensor's order. Null if there is no data.
  StoredPtr stored{};
  /// The dtype of the values, which a weight without data has too.
  at::ScalarType dtype = at::kFloat;
  /// The dtype that ops see, if the compute_dtype option has them intercepted.
  std::optional<at::ScalarType> compute_dtype{};
  /// Whether the data can be read again from a file, so that it need not stay in memory.
  bool in_file = false;
  /// Whether it comes from the checkpoint being loaded, and not from the model.
  bool is_new = false;
  /// Whether the load quantises it. Its blocks are then in no file, though they take no memory yet.
  bool is_quantized_here = false;
  /// Whether it may use the file's own pages.
  bool mapped = false;
  /// Whether it may not be streamed.
  bool fixed = false;
  /// Null unless ranks multiply it together.
  SharesPtr shares{};

  [[nodiscard]] static PendingWeight of(StoredWeight weight) {
    PendingWeight pending{.dtype = weight.dtype, .in_file = weight.is_in_file()};
    pending.stored = std::make_shared<StoredWeight>(std::move(weight));
    return pending;
  }

  /// Whether it needs decoding at each use, even when it is resident.
  [[nodiscard]] bool is_encoded() const {
    return stored && (visible_dtype() != dtype || stored->codec);
  }

  /// Whether this rank need keep only its share, since it can get the other rows again.
  [[nodiscard]] bool keeps_only_share() const { return shares && (in_file || is_quantized_here); }

  /// The size of what is kept of it, if it has data.
  [[nodiscard]] std::int64_t kept_bytes() const {
    return keeps_only_share() ? shares->own_bytes() : stored->bytes();
  }

  [[nodiscard]] at::ScalarType visible_dtype() const { return compute_dtype.value_or(dtype); }

  /// From now on it is kept as these values.
  void become(const Part& values) {
    stored = std::make_shared<StoredWeight>(StoredWeight::plain(values.source, values.dtype));
    dtype = values.dtype;
  }

  /// Makes it an ordinary tensor of that dtype.
  void decode_as(at::ScalarType wanted, const std::string& name) {
    if (stored) become(cast_part(values_of(*stored, name), wanted, name));
    dtype = wanted;
    compute_dtype.reset();
    mapped = false;
  }
};

/// What a tensor holds now, wherever the data is.
[[nodiscard]] inline PendingWeight present_weight(const at::Tensor& tensor) {
  const auto* hollow = backing_as<Hollow>(tensor);
  const bool is_whole_weight = hollow != nullptr && hollow->stored &&
                               hollow->shows_values(tensor) &&
                               tensor.sizes() == at::IntArrayRef(hollow->sizes) &&
                               tensor.strides() == at::IntArrayRef(hollow->strides);
  if (!is_whole_weight) {
    if (tensor.is_meta()) return {.dtype = tensor.scalar_type()};
    // A weight that is dispatched again must not keep its earlier load alive.
    const auto* resident = backing_as<Resident>(tensor);
    const LazyTensor values(hollow != nullptr     ? tensor.detach().clone()
                            : resident != nullptr ? view_like(tensor, resident->whole)
                                                  : tensor);
    return PendingWeight::of(StoredWeight::plain(values, tensor.scalar_type()));
  }
  PendingWeight pending = PendingWeight::of(*hollow->stored);
  pending.compute_dtype = hollow->compute_dtype;
  if (pending.stored->is_packed()) return pending;
  Part values = values_of(*pending.stored, hollow->name);
  if (!tensor.is_contiguous()) values.source = from_memory_order(values.source, tensor.strides());
  pending.become(values);
  return pending;
}

}  // namespace bigtorch::detail
