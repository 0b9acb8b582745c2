#pragma once

// What a model already holds, which a second load or dispatch must reckon with.

#include <set>
#include <vector>

#include "bigtorch/detail/memory/offloaded.h"

namespace bigtorch::detail {

/// The tensors whose memory a model's tensor keeps alive: itself, or its resident parts.
[[nodiscard]] inline c10::SmallVector<at::Tensor, 1> data_held_by(const at::Tensor& tensor) {
  c10::SmallVector<at::Tensor, 1> data;
  if (tensor.is_meta()) return data;
  if (is_placeholder(tensor)) {
    for (const Part& part : weight_of(tensor).stored->parts) {
      if (at::Tensor memory = part.source.in_memory(); memory.defined()) data.push_back(memory);
    }
  } else {
    data.push_back(tensor);
  }
  return data;
}

/// The bytes on each device that go when these nodes get other data, their window included.
[[nodiscard]] inline DeviceBytes memory_held_by(const ModuleTree& tree,
                                                const std::vector<int>& nodes) {
  DeviceBytes bytes;
  std::set<const Pool*> pools;
  for (const int node : nodes) {
    const at::Tensor& tensor = tree[node].tensor;
    if (tensor.is_meta()) continue;
    for (const at::Tensor& data : data_held_by(tensor))
      bytes[data.device()] += static_cast<std::int64_t>(data.nbytes());
    if (is_placeholder(tensor)) pools.insert(weight_of(tensor).pool.get());
  }
  for (const Pool* pool : pools) {
    for (const auto& [device, working] : pool->working_bytes()) bytes[device] += working;
  }
  return bytes;
}

}  // namespace bigtorch::detail
