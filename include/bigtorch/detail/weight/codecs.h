#pragma once

// The list of codecs. To add one, write its file and add its function to kCodecs.

#include <array>
#include <optional>

#include "bigtorch/detail/weight/packed.h"

namespace bigtorch::detail {

/// Says how to keep a checkpoint's tensor whose values are wanted in `dtype`, or nothing if the
/// tensor is not of this codec's kind. `name` is the tensor that errors blame.
using Store = std::optional<StoredWeight> (*)(const LazyTensor& source, at::ScalarType dtype,
                                              const std::string& name);

/// The first that accepts a tensor gets it.
inline constexpr auto kCodecs = std::to_array<Store>({
    store_packed,
    store_by_casting,
});

[[nodiscard]] inline StoredWeight store(const LazyTensor& source, at::ScalarType dtype,
                                        const std::string& name) {
  for (const Store codec : kCodecs) {
    if (auto weight = codec(source, dtype, name)) return std::move(*weight);
  }
  fail("no codec can keep '", name, "'");
}

}  // namespace bigtorch::detail
