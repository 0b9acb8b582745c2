// run_decompositions wraps each custom op that writes to its arguments, so that the graph stays
// functional. torch/_higher_order_ops/auto_functionalize.py defines the two wrappers.

#include "bigtorch/error.h"
#include "exported/compile.h"
#include "exported/operands.h"
#include "exported/operators.h"

namespace bigtorch::detail {
namespace {

using nlohmann::json;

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
    std::map<std::string, json> arguments;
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
  void emit(const std::string& target, const std::map<std::string, json>& arguments,
            const json& outputs) {
    json& node = nodes_.emplace_back();
    node["target"] = target;
    node["metadata"] = node_.at("metadata");
    node["outputs"] = outputs;
    node["inputs"] = json::array();
    for (const auto& [name, argument] : arguments)
      node["inputs"].push_back({{"name", name}, {"arg", argument}});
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
    const json length = given_[prefix + "_length"];
    if (length.contains("as_none")) return length;
    json items = json::array();
    for (std::int64_t i = 0; i < length.at("as_int").get<std::int64_t>(); ++i)
      items.push_back(view(prefix + "_" + std::to_string(i)));
    return {{"as_optional_tensors", items}};
  }

  json view(const std::string& prefix) {
    const auto part = [&](const char* suffix) { return given_[prefix + suffix]; };
    json index = part("_base_index");
    if (index.contains("as_none")) return index;
    if (index.at("as_int").get<std::size_t>() >= bases_.size()) fail("a wrapped op lacks a base");
    const json& base = bases_[index.at("as_int").get<std::size_t>()];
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
  std::map<std::string, json> given_;
  std::vector<json> bases_;
  std::vector<json> nodes_;
};

}  // namespace

std::vector<json> unwrap_functionalized(const json& node) {
  return FunctionalizedCall(node).unwrap();
}

}  // namespace bigtorch::detail
