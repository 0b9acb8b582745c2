#include "exported/interpreter.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/stack.h>

#include "bigtorch/detail/ops/grouped_product.h"
#include "bigtorch/util/forward.h"

namespace bigtorch::detail {
namespace {

bool condition_holds(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor().is_nonzero() : is_true(value);
}

/// Removes the first values of a stack, and returns them.
Stack take_front(Stack& stack, std::size_t count) {
  const auto end = stack.begin() + static_cast<std::ptrdiff_t>(count);
  Stack front(std::make_move_iterator(stack.begin()), std::make_move_iterator(end));
  stack.erase(stack.begin(), end);
  return front;
}

/// One call of a program. It has all that changes during the call.
class Interpreter {
 public:
  Interpreter(const Code& code, const CallSetting& setting)
      : code_(code), setting_(setting), slots_(code.dtypes.size()) {}

  /// Replaces the graph's inputs on the stack by its outputs.
  void run(const Graph& graph, Stack& stack) {
    for (std::size_t i = 0; i < graph.inputs.size(); ++i) store(graph.inputs[i], stack[i]);
    stack.clear();
    for (const GraphNode& node : graph.nodes) {
      try {
        step(node, stack);
      } catch (const c10::OutOfMemoryError&) {
        throw;
      } catch (const c10::Error& error) {
        fail(node.label, " fails: ", error.what_without_backtrace());
      }
    }
    for (const Operand& output : graph.outputs)
      stack.push_back(load(output, setting_.converts && &graph == &code_.graph));
    for (const Operand& output : graph.outputs) {
      if (output.slot != kNoSlot) slots_[output.slot] = c10::IValue();
    }
  }

 private:
  void step(const GraphNode& node, Stack& stack) {
    using enum GraphNode::WeightUse;
    const bool casts = setting_.converts && node.weight_use == kCasts;
    for (const Operand& operand : node.operands)
      stack.push_back(load(operand, casts && !is_written(node, stack.size())));
    const bool narrows =
        setting_.converts && node.weight_use == kComputesInIt && cast_to_weight(node, stack);
    // The stack now has the last handles, so the memory is free as soon as the op returns.
    for (const SlotIndex slot : node.last_uses) slots_[slot] = c10::IValue();
    execute(node, stack);
    for (std::size_t i = 0; i < node.results.size(); ++i) {
      const Destination& result = node.results[i];
      if (result.slot == kNoSlot && !result.items) continue;
      if (i >= stack.size()) fail(node.label, " gives too few results");
      if (result.items) {
        store_items(node, *result.items, stack[i]);
      } else {
        if (narrows) stack[i] = in_own_dtype(result.slot, stack[i]);
        store(result.slot, stack[i]);
      }
    }
    stack.clear();
  }

  void execute(const GraphNode& node, Stack& stack) {
    using enum GraphNode::Kind;
    if (node.op) return call_on_stack(*node.op, stack);
    switch (node.kind) {
      case kArithmetic:
        stack = {node.arithmetic->apply(stack)};
        return;
      case kGroupedProduct:
        stack = {grouped_product(stack[0].toTensor(), stack[1].toTensor(), stack[2].toTensor())};
        return;
      case kGradMode: {
        const at::AutoGradMode mode(condition_holds(take_front(stack, 1)[0]));
        return run(node.subgraphs[0], stack);
      }
      case kAutocast:
        return run_in_autocast(node.subgraphs[0], stack);
      case kCond:
        return run(node.subgraphs[condition_holds(take_front(stack, 1)[0]) ? 0 : 1], stack);
      case kWhile:
        return run_while(node, stack);
      case kScan:
        return run_scan(node, stack);
      default:
        return run(node.subgraphs[0], stack);
    }
  }

  /// The operands begin with the device type, the dtype and whether autocast is on.
  void run_in_autocast(const Graph& body, Stack& stack) {
    const Stack own = take_front(stack, 3);
    const c10::DeviceType device = setting_.device.type();
    const std::string& named = own[0].toStringRef();
    // A region for another device than the export's had no effect there.
    if (named != code_.device) return run(body, stack);
    const at::ScalarType usual = named == "cpu" ? at::kBFloat16 : at::kHalf;
    const AutocastGuard guard(device, own[1].isNone() ? usual : own[1].toScalarType());
    at::autocast::set_autocast_enabled(device, condition_holds(own[2]));
    run(body, stack);
  }

  /// Gives the carried operands their values for the next step, from the front of `results`.
  static void carry(const GraphNode& node, Stack& results, Stack& operands) {
    if (results.size() < node.carried) fail(node.label, " gives too few results");
    std::move(results.begin(), results.begin() + static_cast<std::ptrdiff_t>(node.carried),
              operands.begin());
  }

  void run_while(const GraphNode& node, Stack& stack) {
    while (true) {
      Stack values = stack;
      run(node.subgraphs[0], values);
      if (values.size() != 1) fail(node.label, " has a condition that is not one value");
      if (!condition_holds(values[0])) return stack.resize(node.carried);
      values = stack;
      run(node.subgraphs[1], values);
      carry(node, values, stack);
    }
  }

  /// For scan, and for map, which carries nothing. The other results of the steps are stacked.
  void run_scan(const GraphNode& node, Stack& stack) {
    const std::int64_t steps = stack[node.carried].toTensor().size(0);
    std::vector<std::vector<at::Tensor>> rows(node.subgraphs[0].outputs.size());
    for (std::int64_t row = 0; row < steps; ++row) {
      Stack values = stack;
      for (std::size_t i = node.carried; i < node.carried + node.sliced; ++i)
        values[i] = values[i].toTensor().select(0, row);
      run(node.subgraphs[0], values);
      carry(node, values, stack);
      for (std::size_t i = node.carried; i < rows.size(); ++i)
        rows[i].push_back(values[i].toTensor());
    }
    stack.resize(node.carried);
    for (std::size_t i = node.carried; i < rows.size(); ++i) stack.emplace_back(at::stack(rows[i]));
  }

  c10::IValue load(const Operand& operand, bool casts) const {
    switch (operand.kind) {
      case Operand::Kind::kSlot:
        return casts ? in_own_dtype(operand.slot, slots_[operand.slot]) : slots_[operand.slot];
      case Operand::Kind::kSlotAsTensor:
        return number_as_tensor(slots_[operand.slot]);
      case Operand::Kind::kSlotAsFloat:
        return real_of(slots_[operand.slot]);
      case Operand::Kind::kDevice:
        return setting_.device;
      case Operand::Kind::kDtype:
        return setting_.dtype_for(operand.constant.toScalarType());
      case Operand::Kind::kList: {
        c10::impl::GenericList list(operand.constant.toList().elementType());
        list.reserve(operand.items.size());
        for (const Operand& item : operand.items) list.push_back(load(item, casts));
        return list;
      }
      default:
        return operand.constant;
    }
  }

  void store(SlotIndex slot, c10::IValue& value) {
    if (slot != kNoSlot) slots_[slot] = std::move(value);
  }

  void store_items(const GraphNode& node, const std::vector<SlotIndex>& slots,
                   const c10::IValue& list) {
    const c10::ArrayRef<c10::IValue> items = list.toListRef();
    if (items.size() != slots.size()) {
      fail(node.label, " gives ", items.size(), " tensors for these inputs, and gave ",
           slots.size(), " at export");
    }
    for (std::size_t i = 0; i < slots.size(); ++i) {
      if (slots[i] != kNoSlot) slots_[slots[i]] = items[i];
    }
  }

  // The rest is for weights of other dtypes. See Note [Other dtypes].

  static bool is_written(const GraphNode& node, std::size_t argument) {
    const c10::AliasInfo* alias =
        node.op ? node.op->schema().arguments()[argument].alias_info() : nullptr;
    return alias != nullptr && alias->isWrite();
  }

  /// The dtype that the graph expects in the slot, if the value has another.
  std::optional<at::ScalarType> missed_dtype(SlotIndex slot, const c10::IValue& value) const {
    const std::optional<at::ScalarType>& exported = code_.dtypes[slot];
    if (!exported || !value.isTensor() || !value.toTensor().defined()) return std::nullopt;
    const at::ScalarType wanted = setting_.dtype_for(*exported);
    return value.toTensor().scalar_type() == wanted ? std::nullopt : std::optional(wanted);
  }

  c10::IValue in_own_dtype(SlotIndex slot, const c10::IValue& value) const {
    const auto dtype = missed_dtype(slot, value);
    return dtype ? c10::IValue(value.toTensor().to(*dtype)) : value;
  }

  void find_largest_weight(const std::vector<Operand>& operands, at::Tensor& largest) const {
    for (const Operand& operand : operands) {
      find_largest_weight(operand.items, largest);
      if (operand.slot == kNoSlot || !missed_dtype(operand.slot, slots_[operand.slot])) continue;
      const at::Tensor& weight = slots_[operand.slot].toTensor();
      if (!largest.defined() || weight.numel() > largest.numel()) largest = weight;
    }
  }

  /// Returns whether there is a weight of another dtype among the operands.
  bool cast_to_weight(const GraphNode& node, Stack& stack) const {
    at::Tensor weight;
    find_largest_weight(node.operands, weight);
    if (!weight.defined()) return false;
    for (c10::IValue& value : stack) {
      map_tensors(value, [&](const at::Tensor& tensor) {
        const bool differs = tensor.is_floating_point() && tensor.dtype() != weight.dtype();
        return differs ? tensor.to(weight.scalar_type()) : tensor;
      });
    }
    return true;
  }

  const Code& code_;
  const CallSetting& setting_;
  std::vector<c10::IValue> slots_;
};

}  // namespace

Stack run_code(const Code& code, const CallSetting& setting, Stack inputs) {
  Interpreter(code, setting).run(code.graph, inputs);
  return inputs;
}

}  // namespace bigtorch::detail
