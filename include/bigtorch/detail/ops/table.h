#pragma once

// The ops that have a handler. To add one, write its file and add its line to kHandlers. Any other
// op runs whole.

#include <array>
#include <string_view>

#include "bigtorch/detail/ops/cast.h"
#include "bigtorch/detail/ops/grouped_product.h"
#include "bigtorch/detail/ops/lookup.h"
#include "bigtorch/detail/ops/multiply.h"
#include "bigtorch/detail/ops/record_stream.h"

namespace bigtorch::detail {

struct OpHandler {
  enum class Stage : std::uint8_t {
    /// It gets each call that takes an offloaded weight, once the refusals have let that pass.
    kValues,
    /// It gets each intercepted call, before anything else does.
    kFirst,
  };

  /// With its overload, as the op's schema spells it.
  std::string_view op;
  /// Returns whether it finished the call. If not, it may have put smaller operands in their place.
  bool (*handle)(Call& call) = nullptr;
  Stage stage = Stage::kValues;
  /// Null unless the op is a matrix product.
  DescribeProduct describe = nullptr;
};

template <DescribeProduct kDescribe>
[[nodiscard]] constexpr OpHandler product_handler(std::string_view op) {
  return {.op = op, .handle = handle_product<kDescribe>, .describe = kDescribe};
}

inline constexpr auto kHandlers = std::to_array<OpHandler>({
    product_handler<describe_linear>("aten::linear"),
    product_handler<describe_matmul>("aten::matmul"),
    {"aten::linalg_matmul", handle_through_other_ops},
    product_handler<describe_mm<2>>("aten::mm"),
    product_handler<describe_mm<2>>("aten::addmm"),
    product_handler<describe_mm<1>>("aten::mv"),
    product_handler<describe_mm<1>>("aten::addmv"),
    product_handler<describe_bmm>("aten::bmm"),
    {"aten::_grouped_mm", handle_grouped_mm},
    {"aten::embedding", handle_embedding},
    {"aten::embedding_bag", handle_embedding_bag},
    {"aten::embedding_bag.padding_idx", handle_embedding_bag},
    {"aten::index_select", handle_index_select},
    {"aten::index.Tensor", handle_index},
    {"aten::copy_", handle_copy},
    {"aten::equal", handle_equal},
    {"aten::clone", handle_clone},
    {"aten::_to_copy", handle_through_other_ops},
    {"aten::as_strided_copy", handle_through_other_ops},
    {"aten::as_strided_scatter", handle_through_other_ops},
    {"aten::to.dtype", handle_to, OpHandler::Stage::kFirst},
    {"aten::to.device", handle_to, OpHandler::Stage::kFirst},
    {"aten::_has_compatible_shallow_copy_type", handle_set_data, OpHandler::Stage::kFirst},
    {"aten::record_stream", handle_record_stream, OpHandler::Stage::kFirst},
});

/// Its `handle` is null for an op that has none. This is asked once for each op.
[[nodiscard]] inline OpHandler handler_of(const c10::OperatorHandle& op) {
  const std::string name = c10::toString(op.operator_name());
  for (const OpHandler& handler : kHandlers) {
    if (handler.op == name) return handler;
  }
  return {};
}

}  // namespace bigtorch::detail
