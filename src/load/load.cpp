// The entry points of load.h, compiled once so that callers need not.

#include "bigtorch/load.h"

#include "bigtorch/detail/load/loader.h"
#include "formats/composite/composite.h"

namespace bigtorch {

LoadReport load_checkpoint_and_dispatch(ModuleRef model, const CheckpointLocation& checkpoint,
                                        const LoadOptions& options) {
  LoadReport report;
  const auto load = [&] {
    report = detail::Loader(model, checkpoint, options).load_and_dispatch();
  };
  options.ranks ? detail::fail_together(*options.ranks, load) : load();
  return report;
}

LoadReport load_checkpoint_in_model(ModuleRef model, const CheckpointLocation& checkpoint,
                                    const LoadOptions& options) {
  return detail::Loader(model, checkpoint, options).load_in_place();
}

PlanPreview preview_load(ModuleRef model, const CheckpointLocation& checkpoint,
                         const LoadOptions& options) {
  PlanPreview preview;
  const auto plan = [&] { preview = detail::Loader(model, checkpoint, options).preview(); };
  options.ranks ? detail::fail_together(*options.ranks, plan) : plan();
  if (options.ranks) detail::await_loads(*options.ranks);
  return preview;
}

StateDict load_state_dict(const CheckpointLocation& checkpoint, const StateDictOptions& options) {
  const Checkpoint source(checkpoint, {.key = options.key,
                                       .allow_partial = options.allow_partial,
                                       .keep_codes = options.keep_codes,
                                       .variant = options.variant,
                                       .revision = options.revision,
                                       .subfolder = options.subfolder});
  if (options.dtype) detail::refuse_to_cast_codes(source.tensors());
  std::vector<detail::ReadRequest> requests;
  for (const auto& [name, tensor] : source.tensors()) {
    const Placement* placement = detail::find_placement(options.device_map, name);
    const bool casts = options.dtype && c10::isFloatingType(tensor.scalar_type());
    requests.push_back(
        {&name, &tensor, casts ? *options.dtype : tensor.scalar_type(),
         placement != nullptr && placement->is_accelerator() ? placement->device() : c10::kCPU});
  }
  const auto tensors = detail::read_tensors(requests, options.progress);
  StateDict result;
  for (std::size_t i = 0; i < requests.size(); ++i) result.set(*requests[i].name, tensors[i]);
  return result;
}

}  // namespace bigtorch
