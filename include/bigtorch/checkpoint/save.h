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

/// Options for save_model and save_tensors.
struct SaveOptions {
  /// The most tensor data in one file, unless one tensor is larger.
  ByteSize max_shard_size = 5'000'000'000;
  /// The dtype for floating-point tensors. It is an error if some of them are the codes of a
  /// quantised weight. Default: each keeps its own.
  std::optional<at::ScalarType> dtype{};
  /// Is told how far the writing has come, and may cancel it.
  Progress progress{};
};

/// Writes model.safetensors, or shards and their index, into `folder`. A tie is written once, under
/// its first name. Offloaded weights stream through in bounded memory. Until the new checkpoint is
/// whole on disk the old one is untouched, even if the model streams from it.
BIGTORCH_API void save_model(ModuleRef model, const std::filesystem::path& folder,
                             const SaveOptions& options = {});

/// Does what save_model does for tensors from anywhere, such as another Checkpoint.
BIGTORCH_API void save_tensors(const LazyTensors& tensors, const std::filesystem::path& folder,
                               const SaveOptions& options = {});

/// Writes one safetensors file, which appears only once it is whole.
BIGTORCH_API void save_file(const LazyTensors& tensors, const std::filesystem::path& file);

/// Options for save_gguf.
struct GgufOptions {
  /// Quantises the matrices to "q8_0" or "q4_k". Default: every tensor keeps its dtype, and a
  /// packed one is written as its fp32 values.
  std::string quantize{};
  /// The keys and values to write. Those that say how another file was stored, such as the keys of
  /// a split file, are left out.
  GgufMetadata metadata{};
  /// Is told how far the writing has come, and may cancel it.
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
