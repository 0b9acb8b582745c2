#pragma once

// A program's graph in the form in which it runs: ops are resolved, constant arguments are built,
// and each value has a numbered slot. Nothing changes it once it is built, so threads share it.

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <string>
#include <vector>

#include "bigtorch/detail/core/torch_internals.h"
#include "exported/arithmetic.h"

namespace bigtorch::detail {

using SlotIndex = std::int32_t;
inline constexpr SlotIndex kNoSlot = -1;

/// An argument of a node, or a result of a graph.
struct Operand {
  enum class Kind : std::uint8_t {
    kConstant,
    kSlot,
    /// A number in a slot, for an argument that must be a tensor or a float.
    kSlotAsTensor,
    kSlotAsFloat,
    /// A list that has a slot among its items.
    kList,
    /// The device that the program was exported on, which stands for the one that it runs on.
    kDevice,
    /// A constant dtype. See Note [Other dtypes].
    kDtype,
  };

  Kind kind = Kind::kConstant;
  SlotIndex slot = kNoSlot;
  /// For a list, an empty one of its type.
  c10::IValue constant{};
  std::vector<Operand> items{};
};

/// Where one result of a node goes. The items of a list each have a slot.
struct Destination {
  SlotIndex slot = kNoSlot;
  std::optional<std::vector<SlotIndex>> items{};
};

struct GraphNode;

struct Graph {
  /// kNoSlot for one that nothing reads.
  std::vector<SlotIndex> inputs;
  std::vector<GraphNode> nodes;
  std::vector<Operand> outputs;
};

struct GraphNode {
  enum class Kind : std::uint8_t {
    kOp,
    kArithmetic,
    kGroupedProduct,
    // These run the node's subgraphs.
    kCall,
    kGradMode,
    kAutocast,
    kCond,
    kWhile,
    kScan,
  };
  /// What the node does with a weight of another dtype. See Note [Other dtypes].
  enum class WeightUse : std::uint8_t { kCasts, kPassesOn, kComputesInIt };

  Kind kind = Kind::kOp;
  WeightUse weight_use = WeightUse::kCasts;
  std::optional<c10::OperatorHandle> op{};
  const Arithmetic* arithmetic = nullptr;
  std::vector<Operand> operands{};
  std::vector<Destination> results{};
  /// The slots that no later node reads.
  std::vector<SlotIndex> last_uses{};
  std::vector<Graph> subgraphs{};
  /// In a loop, the operands begin with this many that each step replaces, and then this many
  /// that each step takes a row of.
  std::size_t carried = 0;
  std::size_t sliced = 0;
  /// The op and the Python module, for errors.
  std::string label{};
};

/// A graph with its subgraphs, which share one numbering of slots.
struct Code {
  Graph graph{};
  /// For each slot, the dtype that it had at export, if it holds a tensor.
  std::vector<std::optional<at::ScalarType>> dtypes{};
  /// The type of the device that the program was exported on.
  std::string device{};
  /// The first op that acts as in training, or "".
  std::string training_op{};
  /// Whether an op takes the bits of one dtype for another.
  bool reinterprets_bits = false;
};

/// A number as Python passes it to an op that takes a tensor: it does not promote the dtype.
[[nodiscard]] at::Tensor number_as_tensor(const c10::IValue& number);

}  // namespace bigtorch::detail
