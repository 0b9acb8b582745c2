#pragma once

#include "bigtorch/detail/memory/offloaded.h"
#include "bigtorch/detail/ops/op.h"

namespace bigtorch::detail {

/// Torch's allocator ignores `record_stream` on a tensor that lies within an allocation, as a
/// weight in a slab does, so it is told about the whole allocation. The window has events of its
/// own.
inline bool handle_record_stream(Call& call) {
  at::Tensor tensor = call[0].toTensor();
  while (const auto* part = backing_as<SubStorage>(tensor))
    tensor = view_of(part->whole, at::kByte, {0});
  call[0] = tensor;
  is_placeholder(tensor) ? call.finish({}) : call.run();
  return true;
}

}  // namespace bigtorch::detail
