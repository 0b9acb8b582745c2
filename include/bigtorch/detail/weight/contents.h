#pragma once

#include <memory>

#include "bigtorch/checkpoint/lazy_tensor.h"
#include "bigtorch/detail/core/cast.h"
#include "bigtorch/detail/weight/empty.h"

namespace bigtorch::detail {

/// What a tensor holds, or is to hold, wherever the data is.
struct Contents {
  /// Null if there is no data.
  std::shared_ptr<const LazyTensor> source{};
  /// The source is read as the first, then cast to each of the others.
  Dtypes dtypes{};
  /// Whether it comes from the checkpoint being loaded, and not from the model.
  bool is_new = false;

  [[nodiscard]] static Contents of(LazyTensor tensor) {
    const at::ScalarType dtype = tensor.scalar_type();
    return {std::make_shared<const LazyTensor>(std::move(tensor)), {dtype}};
  }

  [[nodiscard]] bool is_in_file() const {
    return source && (source->pieces().empty() || source->pieces()[0].file);
  }

  void cast_to(at::ScalarType dtype) {
    if (dtypes.size() == 1 && (!source || dtypes[0] == source->scalar_type())) dtypes.clear();
    if (dtypes.empty() || dtypes.back() != dtype) dtypes.push_back(dtype);
  }
};

[[nodiscard]] inline Contents contents_of(const at::Tensor& tensor) {
  const auto* hollow = backing_as<Hollow>(tensor);
  const bool whole = hollow != nullptr && hollow->source && is_whole(tensor) &&
                     tensor.sizes() == hollow->source->sizes();
  if (whole)
    return {hollow->source, hollow->dtypes.empty() ? Dtypes{tensor.scalar_type()} : hollow->dtypes};
  if (tensor.is_meta()) return {nullptr, {tensor.scalar_type()}};
  return Contents::of(LazyTensor(hollow == nullptr ? tensor : tensor.clone()));
}

[[nodiscard]] inline at::Tensor cast_through(at::Tensor values, const Dtypes& dtypes,
                                             const std::string& name) {
  for (const at::ScalarType dtype : dtypes) {
    check_cast(values, dtype, name);
    values = values.to(dtype);
  }
  return values;
}

}  // namespace bigtorch::detail
