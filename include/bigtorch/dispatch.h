#pragma once

#include <filesystem>
#include <optional>
#include <utility>
#include <vector>

#include "bigtorch/detail/core/api.h"
#include "bigtorch/detail/core/names.h"
#include "bigtorch/module/tensors.h"
#include "bigtorch/offload/pool.h"
#include "bigtorch/offload/report.h"
#include "bigtorch/plan/budget.h"

namespace bigtorch {

/// Options for dispatch_model.
struct DispatchOptions {
  /// The device that computes with offloaded weights. Default: the map's GPU with the lowest index,
  /// or else the CPU.
  std::optional<Placement> main_device{};
  /// A weight that the map puts on "disk", and that is in no checkpoint, is written to a temporary
  /// file in this folder.
  std::filesystem::path offload_dir{};
  /// Whether buffers may be offloaded too.
  bool offload_buffers = false;
  /// The bytes allowed on each device, which the map and the window must fit in. Empty: no limit.
  MaxMemory max_memory{};
  /// As in LoadOptions::expert_modules.
  std::vector<std::string> expert_modules = detail::default_expert_modules();
  /// As in LoadOptions::min_window.
  ByteSize min_window = 0;
  /// Counts the model in this pool's budgets, in place of `max_memory`. The map is obeyed.
  std::optional<MemoryPool> pool{};
  /// As in LoadOptions::multiply_on_cpu.
  bool multiply_on_cpu = false;
};

/// Spreads a loaded model over the map's devices, and freezes it. A model may be dispatched again.
/// Tied tensors go to the fastest of their places.
BIGTORCH_API LoadReport dispatch_model(ModuleRef model, const DeviceMap& device_map,
                                       const DispatchOptions& options = {});

/// The map cannot be left out. Without this overload g++ would ignore the designator in
/// `{.max_memory = {{"cpu", "6MB"}}}`, and take the budgets for a map.
LoadReport dispatch_model(ModuleRef model, const DispatchOptions& options) = delete;

/// Options for cpu_offload and disk_offload.
struct OffloadOptions {
  /// The device that computes. Default: the device of the first parameter.
  std::optional<Placement> execution_device{};
  /// Whether buffers are offloaded too.
  bool offload_buffers = false;
  /// Counts the model in this pool's budgets. Its weights then stay on the execution device for as
  /// long as the pool has no better use for the room.
  std::optional<MemoryPool> pool{};
};

/// Keeps every weight in RAM, and copies it to the execution device as it is used.
BIGTORCH_API LoadReport cpu_offload(ModuleRef model, const OffloadOptions& options = {});

/// Keeps every weight on disk, and reads it as it is used. A weight that is in no checkpoint is
/// written to a temporary file in `offload_dir`.
BIGTORCH_API LoadReport disk_offload(ModuleRef model, const std::filesystem::path& offload_dir,
                                     const OffloadOptions& options = {});

/// Options for undispatch_model.
struct UndispatchOptions {
  /// Where all tensors go. Default: the CPU.
  Placement device{};
};

/// Makes every tensor an ordinary one again, on one device. Parameters stay frozen.
BIGTORCH_API void undispatch_model(ModuleRef model, const UndispatchOptions& options = {});

/// Options for align_module_device.
struct AlignOptions {
  /// The device that the data is put on. Default: the one that computes with each weight.
  std::optional<Placement> execution_device{};
  /// Whether the tensors of submodules are included.
  bool recurse = true;
};

/// While it lives, a module's weights have real data pointers, for custom kernels. They take memory
/// beyond the budget, and are read-only. No other thread may use the module as it begins or ends.
class BIGTORCH_API AlignGuard {
 public:
  /// Does what align_module_device does.
  AlignGuard(ModuleRef module, const AlignOptions& options);
  ~AlignGuard();
  AlignGuard(const AlignGuard&) = delete;
  AlignGuard& operator=(const AlignGuard&) = delete;

 private:
  /// Each tensor, and what it showed before.
  std::vector<std::pair<at::Tensor, at::Tensor>> before_;
};

/// Reads a module's offloaded weights into memory for as long as the returned AlignGuard lives.
[[nodiscard]] inline AlignGuard align_module_device(ModuleRef module,
                                                    const AlignOptions& options = {}) {
  return {module, options};
}

/// Returns every parameter and buffer as an ordinary CPU tensor. To write them to disk, save_model
/// needs less memory.
[[nodiscard]] inline StateDict get_state_dict_offloaded_model(ModuleRef model) {
  StateDict result;
  for (const auto& [name, tensor] : state_dict(model)) {
    result.set(name, tensor.to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/false,
                               is_offloaded(tensor)));
  }
  return result;
}

}  // namespace bigtorch
