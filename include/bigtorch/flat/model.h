#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "bigtorch/ordered_map.h"

namespace bigtorch {

/// Where one tensor lies in a flat buffer. `offset` counts bytes; strides count elements.
struct FlatEntry {
  std::int64_t offset = 0;
  at::ScalarType dtype = at::kFloat;
  std::vector<std::int64_t> sizes{};
  std::vector<std::int64_t> strides{};

  bool operator==(const FlatEntry&) const = default;
};

struct FlatMetadata {
  /// Free text that says what laid the model out.
  std::string policy{};
  OrderedMap<std::string, FlatEntry> tensors{};
};

struct FlatModel {
  /// One-dimensional uint8.
  at::Tensor buffer{};
  FlatMetadata metadata{};
};

}  // namespace bigtorch
