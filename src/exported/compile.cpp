#include "exported/compile.h"

#include <ATen/core/function_schema.h>

#include <unordered_set>

#include "bigtorch/detail/core/names.h"
#include "bigtorch/detail/ops/op.h"
#include "exported/operands.h"
#include "exported/operators.h"
#include "exported/rewrite.h"
#include "formats/pytorch/pt2.h"

namespace bigtorch::detail {
namespace {

using nlohmann::json;

template <class Visit>
void for_each_slot(const Operand& operand, const Visit& visit) {
  if (operand.slot != kNoSlot) visit(operand.slot);
  for (const Operand& item : operand.items) for_each_slot(item, visit);
}

/// Has each value freed by the last node that reads it, and never stored if there is none.
void plan_lifetimes(Graph& graph) {
  std::unordered_set<SlotIndex> needed;
  const auto drop_if_unread = [&](SlotIndex& slot) {
    if (!needed.contains(slot)) slot = kNoSlot;
  };
  for (const Operand& output : graph.outputs) needed.insert(output.slot);
  for (std::size_t i = graph.nodes.size(); i-- > 0;) {
    GraphNode& node = graph.nodes[i];
    for (Destination& result : node.results) {
      drop_if_unread(result.slot);
      if (result.items) std::for_each(result.items->begin(), result.items->end(), drop_if_unread);
    }
    for (const Operand& operand : node.operands) {
      for_each_slot(operand, [&](SlotIndex slot) {
        if (needed.insert(slot).second) node.last_uses.push_back(slot);
      });
    }
  }
  std::for_each(graph.inputs.begin(), graph.inputs.end(), drop_if_unread);
}

/// How a higher-order op takes its arguments, with a letter for each: "g" is a subgraph, "c" and
/// "s" are the carried and the sliced operands of a loop, "o" is other operands and "-" is ignored.
/// The last letter repeats.
struct ControlForm {
  GraphNode::Kind kind;
  std::string_view arguments;
  /// The operands that are for the op itself, and not for its subgraphs.
  std::size_t own_operands = 0;
};

ControlForm control_form(const std::string& name) {
  using enum GraphNode::Kind;
  static const std::map<std::string_view, ControlForm> kForms{
      {"wrap_with_set_grad_enabled", {kGradMode, "ogo", 1}},
      {"wrap_with_autocast", {kAutocast, "ooo-go", 3}},
      {"invoke_subgraph", {kCall, "g-o"}},
      {"cond", {kCond, "oggo", 1}},
      {"while_loop", {kWhile, "ggco"}},
      {"map_impl", {kScan, "gso"}},
      {"scan", {kScan, "gcso"}}};
  const auto form = kForms.find(name);
  if (form == kForms.end()) fail("it uses the higher-order op '", name, "', which is unknown");
  return form->second;
}

class GraphCompiler {
 public:
  explicit GraphCompiler(std::string device) : device_(std::move(device)) {}

  Compiled compile(const json& graph) && {
    result_.code.graph = read_graph(graph, nullptr);
    loosen_views(result_.code.graph);
    result_.code.device = device_;
    return std::move(result_);
  }

 private:
  static constexpr int kMostDepth = 16;

  /// `passed` is what the node that owns a subgraph gives it.
  Graph read_graph(const json& description, const std::span<const Operand>* passed) {
    if (++depth_ > kMostDepth) fail("its subgraphs nest more than ", kMostDepth, " deep");
    GraphScope scope{.tensors = &description.at("tensor_values"), .device = device_};
    Graph graph;
    for (const json& input : description.at("inputs")) graph.inputs.push_back(define(scope, input));
    if (passed == nullptr) {
      input_slots_ = static_cast<SlotIndex>(result_.code.dtypes.size());
      for (const SlotIndex slot : graph.inputs) result_.aliases.note(slot, AliasGroups::kIsInput);
    } else if (passed->size() != graph.inputs.size()) {
      fail("a subgraph of ", graph.inputs.size(), " inputs is given ", passed->size());
    } else {
      for (std::size_t i = 0; i < passed->size(); ++i)
        result_.aliases.join((*passed)[i].slot, graph.inputs[i]);
    }
    for (const json& node : description.at("nodes")) add_node(graph, scope, node);
    for (const json& output : description.at("outputs")) append_flat(graph.outputs, scope, output);
    plan_lifetimes(graph);
    --depth_;
    return graph;
  }

  SlotIndex define(GraphScope& scope, const json& argument) {
    const std::string* name = value_name(argument);
    if (name == nullptr) return kNoSlot;
    auto& dtypes = result_.code.dtypes;
    const auto slot = static_cast<SlotIndex>(dtypes.size());
    const auto tensor = scope.tensors->find(*name);
    dtypes.emplace_back();
    if (tensor != scope.tensors->end()) dtypes.back() = pt2_dtype(tensor->at("dtype"));
    result_.aliases.add_slot();
    return scope.slots[*name] = slot;
  }

  static void append_flat(std::vector<Operand>& operands, const GraphScope& scope,
                          const json& argument) {
    const auto items = list_items(argument);
    if (!items) return operands.push_back(scope.operand(argument));
    for (const json& item : *items) operands.push_back(scope.operand(item));
  }

  void add_node(Graph& graph, GraphScope& scope, const json& description) {
    constexpr std::string_view kHigherOrder = "torch.ops.higher_order.";
    const auto& target = description.at("target").get_ref<const std::string&>();
    if (const auto parts = rewrite_node(description)) {
      for (const json& part : *parts) add_node(graph, scope, part);
      return;
    }
    const std::string module = note_modules(description);
    GraphNode node{.label = module.empty() ? target : target + " in '" + module + "'"};
    const json& inputs = description.at("inputs");
    if (target.starts_with(kHigherOrder)) {
      read_control(node, scope, control_form(target.substr(kHigherOrder.size())), inputs);
    } else {
      read_call(node, scope, target, inputs);
    }
    read_results(node, scope, description.at("outputs"));
    if (node.op) note_op(node, *node.op);
    for (const Operand& operand : node.operands) {
      for_each_slot(operand, [&](SlotIndex slot) {
        if (slot < input_slots_)
          result_.uses.try_emplace(slot, InputUse{time_}).first->second.modules.insert(module);
      });
    }
    ++time_;
    graph.nodes.push_back(std::move(node));
  }

  static void read_call(GraphNode& node, const GraphScope& scope, const std::string& target,
                        const json& inputs) {
    if (!target.starts_with("torch.ops.")) node.arithmetic = find_arithmetic(target, inputs.size());
    // transformers defines this op in Python, for the dtypes in which _grouped_mm cannot be traced.
    if (target == "torch.ops.transformers.grouped_mm_fallback.default" && inputs.size() == 3) {
      node.kind = GraphNode::Kind::kGroupedProduct;
      node.weight_use = GraphNode::WeightUse::kComputesInIt;
    } else if (node.arithmetic != nullptr) {
      node.kind = GraphNode::Kind::kArithmetic;
    } else {
      const c10::OperatorHandle op = find_allowed_op(target);
      node.op = op;
      node.weight_use = weight_use_of(op);
      try {
        node.operands = scope.operands(inputs, op.schema());
      } catch (const Error& error) {
        fail(node.label, " cannot be called: ", error.what());
      }
      return;
    }
    for (const json& input : inputs) node.operands.push_back(scope.operand(input.at("arg")));
  }

  void read_control(GraphNode& node, const GraphScope& scope, const ControlForm& form,
                    const json& inputs) {
    node.kind = form.kind;
    node.weight_use = GraphNode::WeightUse::kPassesOn;
    std::vector<const json*> subgraphs;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const json& argument = inputs.at(i).at("arg");
      const char role = form.arguments[std::min(i, form.arguments.size() - 1)];
      const std::size_t before = node.operands.size();
      if (role == 'g') subgraphs.push_back(&argument.at("as_graph").at("graph"));
      if (role != 'g' && role != '-') append_flat(node.operands, scope, argument);
      if (role == 'c') node.carried = node.operands.size() - before;
      if (role == 's') node.sliced = node.operands.size() - before;
    }
    if (inputs.size() + 1 < form.arguments.size() || node.operands.size() < form.own_operands ||
        (node.kind == GraphNode::Kind::kScan && node.sliced == 0))
      fail(node.label, " has too few arguments");
    const auto passed = std::span<const Operand>(node.operands).subspan(form.own_operands);
    for (const json* subgraph : subgraphs) node.subgraphs.push_back(read_graph(*subgraph, &passed));
  }

  void read_results(GraphNode& node, GraphScope& scope, const json& outputs) {
    for (const json& output : outputs) {
      const auto items = list_items(output);
      std::vector<SlotIndex> slots;
      for (const json& item : items.value_or(std::vector<json>()))
        slots.push_back(define(scope, item));
      if (!items) {
        node.results.push_back({define(scope, output)});
      } else if (node.subgraphs.empty()) {
        node.results.push_back({.items = slots});
      } else {
        for (const SlotIndex slot : slots) node.results.push_back({slot});
      }
    }
    // A loop's condition is the one subgraph whose results are not the node's.
    const bool has_condition = node.kind == GraphNode::Kind::kWhile;
    for (std::size_t g = has_condition ? 1 : 0; g < node.subgraphs.size(); ++g) {
      const std::vector<Operand>& given = node.subgraphs[g].outputs;
      if (given.size() < std::max(node.results.size(), node.carried) && !given.empty())
        fail(node.label, " has more results than its subgraph");
      for (std::size_t i = 0; i < std::min(given.size(), node.results.size()); ++i)
        result_.aliases.join(given[i].slot, node.results[i].slot);
    }
  }

  void note_op(GraphNode& node, const c10::OperatorHandle& op) {
    const c10::FunctionSchema& schema = op.schema();
    AliasGroups& aliases = result_.aliases;
    const bool trains = acts_as_in_training(node);
    if (trains && result_.code.training_op.empty()) result_.code.training_op = node.label;
    if (reinterprets_bits(schema)) result_.code.reinterprets_bits = true;
    const bool sees_layout = schema.name().starts_with("aten::as_strided");
    const bool may_be_input = may_return_its_input(schema);
    const OpTraits& traits = traits_.try_emplace(op.operator_name(), op).first->second;
    for (std::size_t i = 0; i < node.operands.size(); ++i) {
      const bool is_aliased = schema.arguments()[i].alias_info() != nullptr;
      for_each_slot(node.operands[i], [&](SlotIndex slot) {
        if (traits.writes[i] || (trains && traits.statistics[i]))
          aliases.note(slot, AliasGroups::kWritten);
        if (sees_layout) aliases.note(slot, AliasGroups::kLayoutMatters);
        if (!is_aliased && !may_be_input) return;
        for (const Destination& result : node.results) {
          aliases.join(slot, result.slot);
          for (const SlotIndex item : result.items.value_or(std::vector<SlotIndex>()))
            aliases.join(slot, item);
        }
      });
    }
  }

  /// The stack is "key,path,class;" for each enclosing module. Returns the innermost one's path.
  std::string note_modules(const json& node) {
    const json& metadata = node.at("metadata");
    const auto stack = metadata.find("nn_module_stack");
    if (stack == metadata.end()) return "";
    std::string_view rest = stack->get_ref<const std::string&>();
    std::string path;
    while (!rest.empty()) {
      const std::string_view entry = rest.substr(0, rest.find(';'));
      rest.remove_prefix(std::min(entry.size() + 1, rest.size()));
      const std::size_t first = entry.find(',');
      const std::size_t last = entry.rfind(',');
      if (first == last) continue;
      path = entry.substr(first + 1, last - first - 1);
      if (!result_.modules.contains(path))
        result_.modules[path] = {std::string(last_component(entry.substr(last + 1))), time_};
    }
    return path;
  }

  /// Export turns `reshape` into `view` where the strides of its example allow it, and those differ
  /// for other inputs and on other devices. The two are the same unless something is written.
  void loosen_views(Graph& graph) {
    const c10::OperatorName view("aten::view", "");
    const c10::OperatorName unsafe_view("aten::_unsafe_view", "");
    const c10::OperatorHandle reshape = find_allowed_op("torch.ops.aten.reshape.default");
    for (GraphNode& node : graph.nodes) {
      for (Graph& subgraph : node.subgraphs) loosen_views(subgraph);
      if (!node.op || (node.op->operator_name() != view && node.op->operator_name() != unsafe_view))
        continue;
      if (!result_.aliases.has(node.operands[0].slot, AliasGroups::kWritten)) node.op = reshape;
    }
  }

  std::string device_;
  Compiled result_;
  std::unordered_map<c10::OperatorName, OpTraits> traits_;
  /// The slots below this are the inputs of the outermost graph.
  SlotIndex input_slots_ = 0;
  std::size_t time_ = 0;
  int depth_ = 0;
};

}  // namespace

Compiled compile_graph(const json& graph, const std::string& device) {
  return GraphCompiler(device).compile(graph);
}

}  // namespace bigtorch::detail
