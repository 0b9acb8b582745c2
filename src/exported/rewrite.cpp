#include "exported/rewrite.h"

#include "exported/operands.h"
#include "exported/operators.h"
#include "formats/json/json.h"

namespace bigtorch::detail {
namespace {

using nlohmann::json;

using NamedArguments = std::map<std::string, json>;

/// A node that stands in the place of `original`.
json node_like(const json& original, const std::string& target, const NamedArguments& arguments,
               const json& outputs) {
  json inputs = json::array();
  for (const auto& [name, argument] : arguments)
    inputs.push_back({{"name", name}, {"arg", argument}});
  return {{"target", target},
          {"inputs", inputs},
          {"outputs", outputs},
          {"metadata", original.at("metadata")}};
}

/// with_effects(token, op, arguments...) returns a new token and the op's results. The tokens only
/// keep such ops in order, as running the nodes in turn does, so they are passed on unread.
std::vector<json> unwrap_effects(const json& node) {
  const json& inputs = node.at("inputs");
  const json& outputs = node.at("outputs");
  const auto target = inputs.at(1).at("arg").at("as_operator").get<std::string>();
  const c10::OperatorHandle op = find_allowed_op(target);
  NamedArguments arguments;
  for (std::size_t i = 2; i < inputs.size(); ++i) {
    auto name = inputs.at(i).at("name").get<std::string>();
    if (name.empty() && i - 2 < op.schema().arguments().size())
      name = op.schema().arguments()[i - 2].name();
    arguments[name] = inputs.at(i).at("arg");
  }
  json results = json::array();
  for (std::size_t i = 1; i < outputs.size(); ++i) results.push_back(outputs.at(i));
  return {node_like(node, "_operator.pos", {{"a", inputs.at(0).at("arg")}},
                    json::array({outputs.at(0)})),
          node_like(node, target, arguments, results)};
}

/// run_decompositions wraps each custom op that writes to its arguments, so that the graph stays
/// functional. This copies what the op writes to, and calls it on the copies.
/// torch/_higher_order_ops/auto_functionalize.py defines the two wrappers.
class FunctionalizedCall {
 public:
  explicit FunctionalizedCall(const json& node) : node_(node) {
    for (const json& input : node.at("inputs"))
      given_[input.at("name").get<std::string>()] = input.at("arg");
  }

  /// The wrapper returns the op's results, or one None, and then the copies.
  std::vector<json> unwrap() && {
    const auto target = given_[""].at("as_operator").get<std::string>();
    const c10::OperatorHandle op = find_allowed_op(target);
    const json& outputs = node_.at("outputs");
    const std::size_t returns = op.schema().returns().size();
    std::size_t next = std::max<std::size_t>(returns, 1);
    const bool has_bases = given_.contains("_all_bases");
    if (has_bases) {
      for (const json& base : list_items(given_["_all_bases"]).value_or(std::vector<json>()))
        bases_.push_back(copy(base, outputs.at(next++)));
    }
    NamedArguments arguments;
    for (const c10::Argument& formal : op.schema().arguments()) {
      const std::string& name = formal.name();
      if (formal.alias_info() != nullptr && formal.alias_info()->isWrite()) {
        arguments[name] = has_bases ? views("_" + name) : copy(given_[name], outputs.at(next++));
      } else if (given_.contains(name)) {
        arguments[name] = given_[name];
      }
    }
    json results = json::array();
    for (std::size_t i = 0; i < returns; ++i) results.push_back(outputs.at(i));
    emit(target, arguments, results);
    return std::move(nodes_);
  }

 private:
  void emit(const std::string& target, const NamedArguments& arguments, const json& outputs) {
    nodes_.push_back(node_like(node_, target, arguments, outputs));
  }

  json copy(const json& source, const json& result) {
    if (const auto sources = list_items(source)) {
      const std::vector<json> results = list_items(result).value_or(std::vector<json>());
      if (results.size() != sources->size()) fail("a wrapped op returns a list of another length");
      for (std::size_t i = 0; i < results.size(); ++i) copy((*sources)[i], results[i]);
    } else if (value_name(source) != nullptr) {
      emit("torch.ops.aten.clone.default", {{"self", source}}, json::array({result}));
    }
    return result;
  }

  /// The argument whose description has this prefix: a view of one base, or a list of such.
  json views(const std::string& prefix) {
    if (!given_.contains(prefix + "_length")) return view(prefix);
    json length = given_[prefix + "_length"];
    if (length.contains("as_none")) return length;
    json items = json::array();
    for (std::int64_t i = 0; i < json_int(length.at("as_int")); ++i)
      items.push_back(view(prefix + "_" + std::to_string(i)));
    return {{"as_optional_tensors", items}};
  }

  json view(const std::string& prefix) {
    const auto part = [&](const char* suffix) { return given_[prefix + suffix]; };
    json index = part("_base_index");
    if (index.contains("as_none")) return index;
    const auto number = static_cast<std::size_t>(json_int(index.at("as_int")));
    if (number >= bases_.size()) fail("a wrapped op lacks a base");
    const json& base = bases_[number];
    const bool is_strided = given_.contains(prefix + "_storage_offset");
    if (!is_strided && !given_.contains(prefix + "_slice_dim")) return base;
    // No name of Python's has a space in it.
    json result{{"as_tensor", {{"name", "view " + prefix}}}};
    if (is_strided) {
      emit("torch.ops.aten.as_strided.default",
           {{"self", base},
            {"size", part("_size")},
            {"stride", part("_stride")},
            {"storage_offset", part("_storage_offset")}},
           json::array({result}));
    } else {
      emit("torch.ops.aten.slice.Tensor",
           {{"self", base},
            {"dim", part("_slice_dim")},
            {"start", part("_slice_start")},
            {"end", part("_slice_end")}},
           json::array({result}));
    }
    return result;
  }

  const json& node_;
  NamedArguments given_;
  std::vector<json> bases_;
  std::vector<json> nodes_;
};

}  // namespace

std::optional<std::vector<json>> rewrite_node(const json& node) {
  const auto& target = node.at("target").get_ref<const std::string&>();
  // It asserts the device and the dtype of the export, and both may differ now.
  if (target == "torch.ops.aten._assert_tensor_metadata.default") return std::vector<json>();
  if (target == "torch.ops.higher_order.with_effects") return unwrap_effects(node);
  if (target.starts_with("torch.ops.higher_order.auto_functionalized"))
    return FunctionalizedCall(node).unwrap();
  // Python defines the prims. This one is the cast that its decompositions leave behind.
  if (target != "torch.ops.prims.convert_element_type.default") return std::nullopt;
  const json& inputs = node.at("inputs");
  const NamedArguments arguments{{"self", inputs.at(0).at("arg")},
                                 {"dtype", inputs.at(1).at("arg")}};
  return std::vector<json>(
      1, node_like(node, "torch.ops.aten._to_copy.default", arguments, node.at("outputs")));
}

}  // namespace bigtorch::detail
