#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "bigtorch/ordered_map.h"

namespace bigtorch {

/// Where one tensor lies in a flat buffer.
struct FlatEntry {
  /// The bytes from the start of the buffer to the tensor's first element.
  std::int64_t offset = 0;
  /// The tensor's dtype.
  at::ScalarType dtype = at::kFloat;
  /// The tensor's shape.
  std::vector<std::int64_t> sizes{};
  /// The tensor's strides, in elements.
  std::vector<std::int64_t> strides{};

  /// Compares every field.
  bool operator==(const FlatEntry&) const = default;
};

/// The layout of a flat buffer.
struct FlatMetadata {
  /// Free text that says what laid the model out.
  std::string policy{};
  /// Where each tensor lies, by name.
  OrderedMap<std::string, FlatEntry> tensors{};
};

/// A model's tensors in one buffer.
struct FlatModel {
  /// The bytes of all tensors, as a uint8 tensor of one dimension.
  at::Tensor buffer{};
  /// Where each tensor lies in the buffer.
  FlatMetadata metadata{};
};

}  // namespace bigtorch
