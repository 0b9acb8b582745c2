#pragma once

// What a model already holds, which a second load or dispatch must reckon with.

#include <map>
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
    if (is_placeholder(tensor)) pools.insert(weight_of(tensor).pool);
  }
  for (const Pool* pool : pools) {
    for (const auto& [device, own] : pool->own_bytes()) bytes[device] += own;
  }
  return bytes;
}

/// The fixed bytes of the tree's tensors that each member of the pool counts.
[[nodiscard]] inline std::map<std::shared_ptr<Member>, DeviceBytes> memory_counted_in(
    const Pool& pool, const ModuleTree& tree) {
  std::map<std::shared_ptr<Member>, DeviceBytes> counted;
  for (const int owner : tree.owners()) {
    const at::Tensor& tensor = tree[owner].tensor;
    std::shared_ptr<Member> member = is_placeholder(tensor) ? weight_of(tensor).member : nullptr;
    if (const auto* resident = backing_as<Resident>(tensor))
      member = std::static_pointer_cast<Member>(resident->member);
    if (!member || member->pool.get() != &pool) continue;
    for (const at::Tensor& data : data_held_by(tensor))
      counted[member][data.device()] += static_cast<std::int64_t>(data.nbytes());
  }
  return counted;
}

}  // namespace bigtorch::detail
