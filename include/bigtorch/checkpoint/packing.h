#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "bigtorch/checkpoint/lazy_tensor.h"
#include "bigtorch/detail/core/api.h"

namespace bigtorch {

/// How a quantised tensor is stored, in its file and in a model.
struct Packing {
  /// The format's name, such as "Q4_K", or "Q4_K+Q6_K" if a rule has joined both.
  std::string format{};
  /// The size of the packed tensor, with its scales.
  std::int64_t bytes = 0;
};

/// Says how a tensor is packed. Returns nothing if it is not quantised, or if rules have transposed
/// it or cut its rows.
[[nodiscard]] BIGTORCH_API std::optional<Packing> packing_of(const LazyTensor& tensor);

/// Whether a checkpoint's tensor has the codes of a quantised weight and not its values, because of
/// `keep_codes` or because the weight cannot be decoded.
[[nodiscard]] BIGTORCH_API bool holds_codes(const LazyTensor& tensor);

}  // namespace bigtorch
