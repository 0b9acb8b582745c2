// The entry points of dispatch.h, compiled once so that callers need not.

#include "bigtorch/dispatch.h"

#include "bigtorch/detail/load/loader.h"

namespace bigtorch {
namespace {

std::vector<detail::Incoming> loaded_contents(const ModuleTree& tree) {
  auto incoming = detail::present_contents(tree);
  for (const int owner : tree.owners()) {
    if (!incoming[owner].contents.source)
      detail::fail("'", tree[owner].name, "' has no data: load a checkpoint first");
  }
  return incoming;
}

LoadReport dispatch(ModuleRef model, const DeviceMap& device_map, const DispatchOptions& options,
                    bool offload_cpu) {
  ModuleTree tree(model);
  auto incoming = loaded_contents(tree);
  detail::PlanRequest request{.device_map = device_map,
                              .max_memory = options.max_memory,
                              .expert_modules = options.expert_modules,
                              .main_device = options.main_device,
                              .offload_cpu = offload_cpu,
                              .min_window = options.min_window};
  if (options.main_device) (void)options.main_device->device();
  detail::describe_incoming(tree, incoming, options.offload_buffers, request);
  detail::Residency plan = detail::ResidencyPlanner(tree, std::move(request)).plan();
  return detail::Installer(tree, std::move(incoming), std::move(plan),
                           {.offload_folder = options.offload_dir})
      .install();
}

DispatchOptions offloading(ModuleRef model, const OffloadOptions& options,
                           const std::filesystem::path& offload_dir) {
  const StateDict tensors = named_module_tensors(model, {.recurse = true});
  const bool has_device = !tensors.empty() && !tensors.begin()->second.is_meta();
  return {options.execution_device.value_or(has_device ? tensors.begin()->second.device()
                                                       : Placement::cpu()),
          offload_dir, options.offload_buffers};
}

}  // namespace

LoadReport dispatch_model(ModuleRef model, const DeviceMap& device_map,
                          const DispatchOptions& options) {
  return dispatch(model, device_map, options, /*offload_cpu=*/false);
}

LoadReport cpu_offload(ModuleRef model, const OffloadOptions& options) {
  return dispatch(model, {{"", "cpu"}}, offloading(model, options, {}), /*offload_cpu=*/true);
}

LoadReport disk_offload(ModuleRef model, const std::filesystem::path& offload_dir,
                        const OffloadOptions& options) {
  return dispatch(model, {{"", "disk"}}, offloading(model, options, offload_dir),
                  /*offload_cpu=*/false);
}

void undispatch_model(ModuleRef model, const UndispatchOptions& options) {
  const ModuleTree tree(model);
  auto incoming = loaded_contents(tree);
  for (auto& [contents, compute_dtype, mapped] : incoming) {
    if (compute_dtype) contents.dtypes.push_back(*compute_dtype);
  }
  auto plan =
      detail::plain_residency(tree, std::vector<Placement>(tree.size(), options.device.device()));
  (void)detail::Installer(tree, std::move(incoming), std::move(plan), {.dispatch = false})
      .install();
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
    values.emplace_back(owner, detail::borrowed(tensor, device, tree[owner].name));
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
