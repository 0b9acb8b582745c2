#pragma once

// Which of the dispatcher's ops a program may use, and what is known of them.

#include "exported/graph.h"

namespace bigtorch::detail {

/// For a target such as "torch.ops.aten.add.Tensor". Throws Error for an op that is not registered,
/// and for one that reaches beyond its tensors.
[[nodiscard]] c10::OperatorHandle find_allowed_op(const std::string& target);

[[nodiscard]] GraphNode::WeightUse weight_use_of(const c10::OperatorHandle& op);

/// Whether the op takes the bits of one dtype for another.
[[nodiscard]] inline bool reinterprets_bits(const c10::FunctionSchema& schema) {
  return schema.name() == "aten::view" && schema.overload_name() == "dtype";
}

/// Whether a result may share an argument's memory, though the schema does not say so.
[[nodiscard]] bool may_return_its_input(const c10::FunctionSchema& schema);

/// Whether the node is a dropout that drops, or a norm that updates its running statistics.
[[nodiscard]] bool acts_as_in_training(const GraphNode& node);

}  // namespace bigtorch::detail
