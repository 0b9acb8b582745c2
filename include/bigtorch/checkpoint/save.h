#pragma once

#include <filesystem>
#include <optional>

#include "bigtorch/checkpoint/gguf_metadata.h"
#include "bigtorch/checkpoint/lazy_tensor.h"
#include "bigtorch/detail/core/api.h"
#include "bigtorch/module/tensors.h"
#include "bigtorch/plan/budget.h"
#include "bigtorch/progress.h"

namespace bigtorch {

struct SaveOptions {
  /// The most tensor data in one file, unless one tensor is larger.
  ByteSize max_shard_size = 5'000'000'000;
  /// For floating-point tensors, and an error if some are codes. Default: each keeps its own.
  std::optional<at::ScalarType> dtype{};
  Progress progress{};
};

/// Writes model.safetensors, or shards and their index, into `folder`. A tie is written once, under
/// its first name. Offloaded weights stream through in bounded memory. Until the new checkpoint is
/// whole on disk the old one is untouched, even if the model streams from it.
BIGTORCH_API void save_model(ModuleRef model, const std::filesystem::path& folder,
                             const SaveOptions& options = {});

/// The same for tensors from anywhere, such as another Checkpoint.
BIGTORCH_API void save_tensors(const LazyTensors& tensors, const std::filesystem::path& folder,
                               const SaveOptions& options = {});

/// Writes one safetensors file, which appears only once it is whole.
BIGTORCH_API void save_file(const LazyTensors& tensors, const std::filesystem::path& file);

struct GgufOptions {
  /// "q8_0" or "q4_k", for the matrices. Default: every tensor keeps its dtype.
  std::string quantize{};
  /// Keys that say how another file was stored, such as those of a split, are left out.
  GgufMetadata metadata{};
  Progress progress{};
};

/// Writes one GGUF file in bounded memory, with the tensors' own names. The file appears only once
/// it is whole.
BIGTORCH_API void save_gguf(const LazyTensors& tensors, const std::filesystem::path& file,
                            const GgufOptions& options = {});

/// Writes accelerate's offload folder: index.json and one raw NAME.dat for each tensor.
BIGTORCH_API void offload_state_dict(const std::filesystem::path& save_dir,
                                     const StateDict& state_dict);

}  // namespace bigtorch
