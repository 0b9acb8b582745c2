#pragma once

// Runs an op that takes a marked tensor. See Note [Interception].

#include "bigtorch/detail/ops/refusals.h"
#include "bigtorch/detail/ops/table.h"

namespace bigtorch::detail {

/// Shapes may flow through an empty tensor; data may not.
inline void run_on_empty(Call& call, const at::Tensor& tensor) {
  const Empty& empty = *backing_as<Empty>(tensor);
  const auto is_real = [](const at::Tensor& t) { return !t.is_meta() && !is_wrapped_number(t); };
  if (call.find(is_real).defined() || (call.traits().mutates && empty.stored))
    fail(empty.refusal());
  if (call.traits().in_place && !call.traits().reshapes_in_place) return call.finish({call[0]});
  try {
    call.run();
  } catch (const c10::Error&) {
    fail(empty.refusal());
  }
  call.each([&](const at::Tensor& result) {
    if (!result.is_meta() || backing_as<Empty>(result) != nullptr) return;
    make_empty(result.storage(), empty.name);
    mark(result);
  });
}

inline void run_marked(Call& call, const OpHandler& handler) {
  if (handler.stage == OpHandler::Stage::kFirst && handler.handle(call)) return;
  if (run_if_together(call)) return;
  if (call.traits().may_view) return call.pass_down();
  const at::Tensor empty =
      call.find([](const at::Tensor& tensor) { return backing_as<Empty>(tensor) != nullptr; });
  if (empty.defined()) return run_on_empty(call, empty);
  if (call.traits().reads_no_data) return call.run();
  refuse_writes(call);
  refuse_gradients(call);
  const std::optional<c10::Device> device = execution_device(call);
  if (device) refuse_capture(call);
  const SteadyPools steady(call);

  const bool copies_anchor =
      call.traits().copies && backing_as<Anchored>(call[0].toTensor()) != nullptr;
  const bool has_handler = handler.handle != nullptr && handler.stage == OpHandler::Stage::kValues;
  if (!has_handler || !call.find(is_placeholder).defined() || !handler.handle(call))
    run_whole(call, device);
  if (device && !call.traits().mutates) follow_results(call, *device, copies_anchor);
}

}  // namespace bigtorch::detail
