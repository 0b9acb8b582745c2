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

/// Options for load_checkpoint_and_dispatch, load_checkpoint_in_model and preview_load. C++
/// requires designated initializers to be written in the order of these fields.
struct LoadOptions {
  /// Where the weights go: a DeviceMap, or one of the strategies "auto" (the default),
  /// "sequential", "balanced" and "balanced_low_0".
  DeviceMapOption device_map{};
  /// The budget of each device, which covers all that the library allocates there. If it is empty,
  /// a strategy takes what is free now, less headroom for activations, and a map has no limit.
  MaxMemory max_memory{};
  /// Classes whose instances accelerate's strategies keep on one device. "auto" needs none, because
  /// a model runs however it is split.
  std::vector<std::string> no_split_module_classes{};
  /// Weights are read from the checkpoint itself. Only one that must be on disk and cannot be read
  /// in place is written to this folder, as a temporary file.
  std::filesystem::path offload_folder{};
  /// Whether buffers may be offloaded too.
  bool offload_buffers = false;
  /// The dtype for floating-point weights. Default: the module's own.
  std::optional<at::ScalarType> dtype{};
  /// If `dtype` is not given, takes each weight's dtype from the file and not from the module.
  bool use_checkpoint_dtype = false;
  /// The dtype that ops see. Parameters of two or more dimensions are kept in `dtype`, or else in
  /// the file's, and are converted as they are used. On the CPU it also gives bf16 and fp16
  /// matrices the library's own products, even if they need no conversion.
  std::optional<at::ScalarType> compute_dtype{};
  /// Weights with one of these in their name, as whole components, load as fp32.
  std::vector<std::string> keep_in_fp32_modules{};
  /// Whether a key that the model lacks is an error. For a tensor that the file lacks, see
  /// `allow_missing`.
  bool strict = false;
  /// Patterns for the tensors that the file may lack. They stay as they are.
  std::vector<std::string> allow_missing{};
  /// Which entry of a nested file holds the weights, as in CheckpointOptions::key. Default: the one
  /// that fits the model.
  std::optional<std::string> key{};
  /// Changes to the checkpoint's names and layouts. See bigtorch::rules.
  KeyRules rules{};
  /// Whether CPU weights that need no conversion use the file's own pages, with no copy. The kernel
  /// then decides what stays in RAM, outside `max_memory`, and changing the file can crash the
  /// process.
  bool mmap = false;
  /// Names of the modules whose children are experts, of which each token uses a few.
  std::vector<std::string> expert_modules = detail::default_expert_modules();
  /// The least size of the window, which is the memory that streamed weights pass through. Set it
  /// if a BudgetError says that one op takes more weights at once than the window holds.
  ByteSize min_window = 0;
  /// Is told how far the load has come, and may cancel it.
  Progress progress{};
  /// Quantises the matrices to "q8_0" or "q4_k" as they are read, and keeps them packed. Those that
  /// do not fit in memory need `offload_folder`.
  std::string quantize{};
  /// As in CheckpointOptions::variant.
  std::string variant{};
  /// As in CheckpointOptions::revision.
  std::string revision{};
  /// As in CheckpointOptions::subfolder.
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
