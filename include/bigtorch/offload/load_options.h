#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "bigtorch/checkpoint/rules.h"
#include "bigtorch/detail/core/names.h"
#include "bigtorch/offload/pool.h"
#include "bigtorch/plan/budget.h"
#include "bigtorch/plan/strategy.h"
#include "bigtorch/progress.h"
#include "bigtorch/ranks/ranks.h"

namespace bigtorch {

struct LoadOptions {
  /// A DeviceMap, or "auto", "sequential", "balanced" or "balanced_low_0".
  DeviceMapOption device_map{};
  /// Covers all that the library allocates on each device. Empty: what is free now, less headroom
  /// for activations; or no limit, if `device_map` is a map.
  MaxMemory max_memory{};
  /// For accelerate's strategies. "auto" needs none, since any split runs.
  std::vector<std::string> no_split_module_classes{};
  /// For what must be on disk and cannot be read in place, in files without names.
  std::filesystem::path offload_folder{};
  /// Whether buffers may be offloaded too.
  bool offload_buffers = false;
  /// For floating-point weights. Default: the module's own.
  std::optional<at::ScalarType> dtype{};
  /// Without `dtype`, takes each weight's dtype from the file instead.
  bool use_checkpoint_dtype = false;
  /// Ops see this dtype, while large weights are kept in `dtype`, or else the file's, and converted
  /// as they are used.
  std::optional<at::ScalarType> compute_dtype{};
  /// Weights with one of these in their name, as whole components, load as fp32.
  std::vector<std::string> keep_in_fp32_modules{};
  /// Whether a key that the model lacks is an error. A tensor that the file lacks always is.
  bool strict = false;
  /// Patterns for the tensors that the file may lack. They stay as they are.
  std::vector<std::string> allow_missing{};
  /// As in CheckpointOptions.
  std::optional<std::string> key{};
  KeyRules rules{};
  /// CPU weights that need no conversion use the file's pages, at no copy. The kernel then decides
  /// what stays in RAM, outside `max_memory`, and changing the file can crash the process.
  bool mmap = false;
  /// Names of the modules whose children are experts, of which each token uses a few.
  std::vector<std::string> expert_modules = detail::default_expert_modules();
  /// For a model in which one op takes more streamed weights than its own module's.
  ByteSize min_window = 0;
  Progress progress{};
  /// "q8_0" or "q4_k": quantises the matrices as they are read, and keeps them packed. Those that
  /// do not fit in memory need `offload_folder`.
  std::string quantize{};
  /// As in CheckpointOptions.
  std::string variant{};
  /// As in CheckpointOptions.
  std::string revision{};
  /// As in CheckpointOptions.
  std::string subfolder{};
  /// Shares this pool's budgets with its other models, in place of `max_memory`.
  std::optional<MemoryPool> pool{};
  /// With a GPU, the CPU multiplies inputs of up to eight rows by the weights that are in RAM. They
  /// are still sent to the GPU for larger inputs. It pays where RAM is faster than the GPU's link.
  bool multiply_on_cpu = false;
  /// Runs the model together with these processes, each of which makes the same load and the same
  /// calls. Each holds, reads and multiplies a share of every matrix, in proportion to its budget.
  std::optional<Ranks> ranks{};
};

}  // namespace bigtorch
