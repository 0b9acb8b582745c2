// The entry points of dispatch.h, compiled once so that callers need not.

#include "bigtorch/dispatch.h"

#include "bigtorch/detail/load/loader.h"

namespace bigtorch {
namespace {

std::vector<detail::PendingWeight> loaded_weights(const ModuleTree& tree) {
  detail::require_no_init_guard();
  std::vector<detail::PendingWeight> weights(tree.size());
  for (const int owner : tree.owners()) {
    weights[owner] = detail::present_weight(tree[owner].tensor);
    if (!weights[owner].stored)
      detail::fail("'", tree[owner].name, "' has no data: load a checkpoint first");
  }
  return weights;
}

LoadReport dispatch(ModuleRef model, const DeviceMap& device_map, const DispatchOptions& options,
                    detail::PlanRequest request = {}) {
  ModuleTree tree(model);
  auto weights = loaded_weights(tree);
  request.device_map = device_map;
  request.max_memory = options.max_memory;
  request.expert_modules = options.expert_modules;
  request.main_device = options.main_device;
  request.min_window = options.min_window;
  detail::plan_within(options.pool, request);
  detail::Residency plan =
      detail::plan_residency(tree, weights, options.offload_buffers, std::move(request));
  return detail::Installer(tree, std::move(weights), std::move(plan),
                           {.offload_folder = options.offload_dir,
                            .pool = options.pool,
                            .multiply_on_cpu = options.multiply_on_cpu})
      .install();
}

DispatchOptions offloading(ModuleRef model, const OffloadOptions& options,
                           const std::filesystem::path& offload_dir) {
  const StateDict tensors = named_module_tensors(model, {.recurse = true});
  const bool has_device = !tensors.empty() && !tensors.begin()->second.is_meta();
  const Placement own = has_device ? tensors.begin()->second.device() : Placement::cpu();
  return {.main_device = options.execution_device.value_or(own),
          .offload_dir = offload_dir,
          .offload_buffers = options.offload_buffers,
          .pool = options.pool};
}

}  // namespace

LoadReport dispatch_model(ModuleRef model, const DeviceMap& device_map,
                          const DispatchOptions& options) {
  return dispatch(model, device_map, options);
}

LoadReport cpu_offload(ModuleRef model, const OffloadOptions& options) {
  return dispatch(model, {{"", "cpu"}}, offloading(model, options, {}),
                  {.offload_cpu = true, .follows_use = options.pool.has_value()});
}

LoadReport disk_offload(ModuleRef model, const std::filesystem::path& offload_dir,
                        const OffloadOptions& options) {
  return dispatch(model, {{"", "disk"}}, offloading(model, options, offload_dir),
                  {.follows_use = options.pool.has_value()});
}

void undispatch_model(ModuleRef model, const UndispatchOptions& options) {
  const ModuleTree tree(model);
  auto weights = loaded_weights(tree);
  for (const int i : tree.owners()) weights[i].decode_as(weights[i].visible_dtype(), tree[i].name);
  auto plan =
      detail::plain_residency(tree, std::vector<Placement>(tree.size(), options.device.device()));
  (void)detail::Installer(tree, std::move(weights), std::move(plan), {.dispatch = false}).install();
}

AlignGuard::AlignGuard(ModuleRef module, const AlignOptions& options) {
  const ModuleTree tree(module);
  std::vector<std::pair<int, at::Tensor>> values;
  for (const int owner : tree.owners()) {
    const at::Tensor tensor = tree[owner].tensor.detach();
    const c10::Device device =
        options.execution_device ? options.execution_device->device() : tensor.device();
    const bool in_scope = options.recurse || tree[owner].parent == 0;
    if (!in_scope || (!is_offloaded(tensor) && !tensor.is_meta() && tensor.device() == device))
      continue;
    if (tensor.is_meta())
      detail::fail("'", tree[owner].name, "' has no data: load and dispatch the model first");
    const auto aligned = std::make_shared<detail::Aligned>();
    aligned->name = tree[owner].name;
    const at::Tensor copy =
        tensor.to(device, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
    values.emplace_back(owner, detail::backed_by(aligned, copy));
  }
  for (const auto& [owner, value] : values) {
    for (const int i : tree.group(owner))
      before_.emplace_back(tree[i].tensor, tree[i].tensor.detach());
  }
  for (const auto& [owner, value] : values) detail::swap_group(tree, owner, value);
}

AlignGuard::~AlignGuard() {
  for (const auto& [tensor, value] : before_) detail::swap_in(tensor, value);
}

}  // namespace bigtorch
