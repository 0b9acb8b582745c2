#pragma once

#include "formats/gguf/header.h"

namespace bigtorch::detail {

/// The values of a GGUF model's tensors. For the architectures that we know, they get the names and
/// the order of rows that transformers uses, unless `as_stored` is set.
[[nodiscard]] LazyTensors gguf_values(const GgufHeader& model, const std::string& origin,
                                      bool as_stored);

}  // namespace bigtorch::detail
