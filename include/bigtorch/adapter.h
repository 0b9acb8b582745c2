#pragma once

// LoRA adapters, in the format of Hugging Face's PEFT. docs/adapters.md is their manual.

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "bigtorch/detail/core/api.h"
#include "bigtorch/module/tensors.h"

namespace bigtorch {

namespace detail {
struct AdapterState;
}

/// Changes to some weights of one model, which apply only within use_adapter. It is a cheap handle:
/// copies share their tensors. It does not keep the model alive, and stays valid when the model is
/// loaded or dispatched again.
class BIGTORCH_API Adapter {
 public:
  /// For the library's own use. Get an adapter from load_adapter or make_adapter.
  explicit Adapter(std::shared_ptr<const detail::AdapterState> state) : state_(std::move(state)) {}

  /// The tensors that require a gradient, for an optimizer. Throws if the adapter is not trainable.
  [[nodiscard]] std::vector<at::Tensor> parameters() const;

  /// Returns every tensor itself, not a copy, under its key in PEFT's file.
  [[nodiscard]] StateDict tensors() const;

  /// For the library's own use.
  [[nodiscard]] const std::shared_ptr<const detail::AdapterState>& state() const { return state_; }

 private:
  std::shared_ptr<const detail::AdapterState> state_;
};

/// Options for load_adapter.
struct LoadAdapterOptions {
  /// Whether its tensors require a gradient, so that training can go on.
  bool trainable = false;
};

/// Reads an adapter for a model that has been loaded. `path` is PEFT's folder, a weights file that
/// has adapter_config.json beside it, or an id in the local Hugging Face cache. Throws
/// CheckpointError for a feature that is not supported, and for a tensor that fits no weight.
[[nodiscard]] BIGTORCH_API Adapter load_adapter(ModuleRef model, const std::filesystem::path& path,
                                                const LoadAdapterOptions& options = {});

/// Options for make_adapter. The defaults are those of PEFT's LoraConfig.
struct AdapterOptions {
  /// The modules to adapt, by their whole names or their last components, such as "q_proj".
  std::vector<std::string> target_modules{};
  /// The inner size of each pair of LoRA matrices, from 1 to 65,536.
  std::int64_t rank = 8;
  /// The adapter's term is scaled by alpha / rank.
  double alpha = 8;
  /// The share of the adapter's inputs that is dropped while gradients are recorded.
  double dropout = 0;
  /// Scales by alpha / sqrt(rank) instead.
  bool use_rslora = false;
  /// Whether weights are [in, out], in modules whose class is neither Linear nor Conv1D.
  bool fan_in_fan_out = false;
};

/// Makes a trainable adapter that changes nothing until it has been trained.
[[nodiscard]] BIGTORCH_API Adapter make_adapter(ModuleRef model, const AdapterOptions& options);

/// Writes adapter_config.json and adapter_model.safetensors into `folder`.
BIGTORCH_API void save_adapter(const Adapter& adapter, const std::filesystem::path& folder);

/// While it lives, this thread's ops on the model's weights take the adapter into account. It takes
/// the place of an outer guard's adapter for the same model. An op that cannot take it throws.
class BIGTORCH_API AdapterGuard {
 public:
  /// Does what use_adapter does.
  AdapterGuard(const Adapter& adapter, double strength);
  ~AdapterGuard();
  AdapterGuard(const AdapterGuard&) = delete;
  AdapterGuard& operator=(const AdapterGuard&) = delete;

 private:
  struct Scope;
  std::unique_ptr<Scope> scope_;
};

/// Applies the adapter on this thread for as long as the returned guard lives. `strength`
/// multiplies the adapter's terms, so with 0 the thread gets the base model.
[[nodiscard]] inline AdapterGuard use_adapter(const Adapter& adapter, double strength = 1) {
  return {adapter, strength};
}

}  // namespace bigtorch
