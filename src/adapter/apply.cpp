#include "adapter/apply.h"

#include <ATen/ops/empty_strided.h>

#include <array>

#include "adapter/terms.h"

namespace bigtorch::detail {
namespace {

/// An argument of a call, and a target that it touches.
struct AdaptedArgument {
  at::Tensor view;
  const TargetPlace* place;
};

using AdaptedArguments = c10::SmallVector<AdaptedArgument, 2>;

[[noreturn]] void refuse_adapted_op(const Call& call, const TargetPlace& place) {
  fail("the adapter in use changes '", place.target->name, "', but ", call.name(),
       " uses that weight in a way that cannot take an adapter. If the op is meant to see the base "
       "model, run it outside use_adapter");
}

bool is_op_among(const Call& call, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, call.name()) > 0;
}

/// The view that an argument would be if the weight had the adapter's values.
at::Tensor view_of_replacement(const Call& call, const AdaptedArgument& argument) {
  const auto& [view, place] = argument;
  const auto [begin, end] = byte_range(view);
  if (begin < place->bytes.first || end > place->bytes.second) refuse_adapted_op(call, *place);
  at::Tensor values = place->target->replacement.to(view.device(), place->dtype);
  if (values.strides() != at::IntArrayRef(place->strides))
    values = at::empty_strided(place->sizes, place->strides, values.options()).copy_(values);
  values = values.as_strided(view.sizes(), view.strides(),
                             values.storage_offset() + view.storage_offset() - place->offset);
  // The op's other inputs must still be brought to its device.
  if (!values.is_cpu()) mark(values);
  return values;
}

void run_adapted(Call& call, const std::optional<Product>& product, WeightUse use,
                 const AdaptedArguments& arguments, c10::function_ref<void()> run_base) {
  if (product && arguments.size() == 1 && suits_few_rows(call, *product, *arguments[0].place))
    return run_on_few_rows(call, *product, *arguments[0].place, run_base);
  std::optional<LoraTerm> term;
  for (const auto& [view, place] : arguments) {
    const AdapterTarget& target = *place->target;
    if (view.scalar_type() != place->dtype || view.is_neg() || view.is_conj())
      refuse_adapted_op(call, *place);
    if (!target.a.defined()) {
      if (target.exempt && use == WeightUse::kOther) refuse_adapted_op(call, *place);
      continue;
    }
    // A product of two adapted weights would need more than the sum of their terms.
    if (term || !(term = lora_term(call, product, view, *place))) refuse_adapted_op(call, *place);
  }
  // Values for one module of a tie come before those for all of them.
  for (const bool for_one_module : {true, false}) {
    for (const AdaptedArgument& argument : arguments) {
      const AdapterTarget& target = *argument.place->target;
      if (!target.replacement.defined() || target.exempt.has_value() != for_one_module) continue;
      const at::Tensor values = view_of_replacement(call, argument);
      call.map([&](const at::Tensor& t) { return t.is_same(argument.view) ? values : t; });
    }
  }
  run_base();
  if (term) call[0] = term->added_to(call[0].toTensor());
}

}  // namespace

bool is_adapted(const at::Tensor& tensor) {
  ActiveAdapters* adapters = ActiveAdapters::current();
  return adapters != nullptr && !adapters->find(tensor).empty();
}

bool run_with_adapters(Call& call, DescribeProduct describe, c10::function_ref<void()> run_base) {
  ActiveAdapters* adapters = ActiveAdapters::current();
  if (adapters == nullptr || call.traits().reads_no_data) return false;
  AdaptedArguments arguments;
  call.each([&](const at::Tensor& tensor) {
    for (const TargetPlace* place : adapters->find(tensor)) arguments.push_back({tensor, place});
  });
  // A gradient formula is that of the base's op, and the adapter's ops have their own.
  if (arguments.empty() || is_inside_gradient_formula()) return false;
  if (call.traits().may_view && call.find(is_marked).defined()) return false;
  // These reach a weight's values only through other ops, which come here in their turn.
  if (call.traits().may_view || is_op_among(call, {"einsum", "tensordot", "linalg_matmul"})) {
    call.pass_down();
    return true;
  }
  const OpContextGuard base_weights(nullptr);
  const ThreadInterception only_marked(false);
  const std::optional<Product> product = describe != nullptr ? describe(call) : std::nullopt;
  const bool looks_up = is_op_among(call, {"embedding", "embedding_bag", "index_select", "index"});
  const WeightUse use = product    ? WeightUse::kProduct
                        : looks_up ? WeightUse::kLookup
                                   : WeightUse::kOther;
  const auto is_exempt = [&](const AdaptedArgument& a) { return a.place->target->exempt == use; };
  arguments.erase(std::remove_if(arguments.begin(), arguments.end(), is_exempt), arguments.end());
  run_adapted(call, product, use, arguments, run_base);
  return true;
}

}  // namespace bigtorch::detail
