#include "exported/operators.h"

#include <set>

#include "bigtorch/error.h"

namespace bigtorch::detail {
namespace {

using Words = std::set<std::string_view>;

/// Any other namespace is ATen's, that of a quantised op, or the application's.
bool reaches_beyond_tensors(const std::string& space, const std::string& name) {
  static const Words kSpaces{"_c10d_functional",
                             "_c10d_functional_autograd",
                             "_dtensor",
                             "_inductor_test",
                             "_test",
                             "c10d",
                             "c10d_functional",
                             "cuda",
                             "debugprims",
                             "inductor",
                             "profiler",
                             "static_runtime",
                             "streams",
                             "symm_mem"};
  static const Words kOps{"aten::from_file",
                          "aten::save",
                          "aten::_print",
                          "aten::warn",
                          "aten::manual_seed",
                          "aten::set_data",
                          "aten::backward",
                          "aten::_backward",
                          "aten::get_gradients",
                          "aten::_cufft_clear_plan_cache",
                          "aten::_cufft_set_plan_cache_max_size",
                          "image::read_file",
                          "image::write_file"};
  return kSpaces.contains(space) || kOps.contains(space + "::" + name);
}

/// The node's constant for that argument, or else null.
const c10::IValue* constant_argument(const GraphNode& node, const c10::FunctionSchema& schema,
                                     std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const auto index = schema.argumentIndexWithName(name);
    if (index && node.operands[*index].kind == Operand::Kind::kConstant)
      return &node.operands[*index].constant;
  }
  return nullptr;
}

}  // namespace

c10::OperatorHandle find_allowed_op(const std::string& target) {
  constexpr std::string_view kPrefix = "torch.ops.";
  const std::size_t first = target.find('.', kPrefix.size());
  const std::size_t last = target.rfind('.');
  if (!target.starts_with(kPrefix) || first == std::string::npos || first == last) {
    fail("it uses the unknown op '", target, "', which is Python code. Calling ",
         "run_decompositions({}) before saving removes those of vmap");
  }
  const std::string space = target.substr(kPrefix.size(), first - kPrefix.size());
  const std::string name = target.substr(first + 1, last - first - 1);
  const std::string overload = target.substr(last + 1);
  if (reaches_beyond_tensors(space, name)) {
    fail("it uses the op '", target, "', which is not allowed, since it touches files, the ",
         "network or the state of the process");
  }
  const auto op = c10::Dispatcher::singleton().findSchema(
      {space + "::" + name, overload == "default" ? "" : overload});
  if (op) return *op;
  fail("it uses the unknown op '", target, "'. ",
       space == "aten"
           ? "This LibTorch may be older than the PyTorch that exported it"
           : "Register " + space + "::" + name + " with TORCH_LIBRARY before opening it");
}

GraphNode::WeightUse weight_use_of(const c10::OperatorHandle& op) {
  static const Words kTakeLargeWeights{"aten::linear",
                                       "aten::matmul",
                                       "aten::mm",
                                       "aten::addmm",
                                       "aten::bmm",
                                       "aten::baddbmm",
                                       "aten::mv",
                                       "aten::addmv",
                                       "aten::einsum",
                                       "aten::_grouped_mm",
                                       "aten::conv1d",
                                       "aten::conv2d",
                                       "aten::conv3d",
                                       "aten::convolution",
                                       "aten::conv_transpose1d",
                                       "aten::conv_transpose2d",
                                       "aten::conv_transpose3d",
                                       "aten::embedding",
                                       "aten::index",
                                       "aten::index_select"};
  const c10::FunctionSchema& schema = op.schema();
  if (kTakeLargeWeights.contains(schema.name()) && !schema.is_mutable())
    return GraphNode::WeightUse::kComputesInIt;
  const bool is_view = !schema.returns().empty() && schema.returns()[0].alias_info() != nullptr &&
                       !schema.is_mutable();
  return is_view && !reinterprets_bits(schema) ? GraphNode::WeightUse::kPassesOn
                                               : GraphNode::WeightUse::kCasts;
}

bool may_return_its_input(const c10::FunctionSchema& schema) {
  static const Words kOps{"aten::type_as",         "aten::_unsafe_view",
                          "aten::unsafe_split",    "aten::unsafe_split_with_sizes",
                          "aten::unsafe_chunk",    "aten::dropout",
                          "aten::feature_dropout", "aten::alpha_dropout",
                          "aten::atleast_1d",      "aten::atleast_2d",
                          "aten::atleast_3d",      "aten::broadcast_tensors",
                          "aten::meshgrid",        "aten::sum_to_size",
                          "aten::einsum"};
  return kOps.contains(schema.name());
}

bool acts_as_in_training(const GraphNode& node) {
  if (!node.op || !node.op->schema().name().starts_with("aten::")) return false;
  const c10::FunctionSchema& schema = node.op->schema();
  const c10::IValue* trains =
      constant_argument(node, schema, {"train", "training", "use_input_stats"});
  if (trains != nullptr && !(trains->isBool() && trains->toBool())) return false;
  if (schema.argumentIndexWithName("running_mean"))
    return trains != nullptr && constant_argument(node, schema, {"running_mean"}) == nullptr;
  const c10::IValue* rate = trains != nullptr ? constant_argument(node, schema, {"p", "dropout"})
                                              : constant_argument(node, schema, {"dropout_p"});
  return rate != nullptr && rate->isDouble() && rate->toDouble() > 0;
}

}  // namespace bigtorch::detail
