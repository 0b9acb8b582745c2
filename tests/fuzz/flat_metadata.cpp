#include <ATen/ops/ones.h>

#include "bigtorch/flat/flatten.h"
#include "harness.h"

void fuzz::one_input(std::string_view bytes) {
  const bigtorch::FlatMetadata metadata = bigtorch::flat_metadata_from_json(bytes);
  if (bigtorch::flat_metadata_from_json(to_json(metadata)).tensors != metadata.tensors)
    std::abort();
  const at::Tensor buffer = at::ones({512}, at::kByte);
  for (const auto& [name, view] : bigtorch::detail::flat_views(buffer, metadata)) {
    const auto* first = static_cast<const std::uint8_t*>(view.const_data_ptr());
    const std::int64_t span = bigtorch::detail::extent(view.sizes(), view.strides());
    // The sanitizer sees a view that reaches past the buffer.
    if (span > 0 && first[span * view.element_size() - 1] != 1) std::abort();
  }
}
