#pragma once

// Attaches an adapter's tensors, whether read or new, to the weights of a model.

#include <string>
#include <unordered_map>

#include "adapter/config.h"
#include "adapter/state.h"

namespace bigtorch::detail {

/// What PEFT puts before each key, and after the name of a module that it has wrapped.
inline constexpr std::string_view kPeftPrefix = "base_model.model.";
inline constexpr std::string_view kPeftWrapped = ".base_layer";

/// The key of a factor in PEFT's file. `letter` is 'A' or 'B'.
[[nodiscard]] std::string factor_key(const std::string& module, bool is_embedding, char letter);

/// The shapes of A and B. For a convolution, A has the kernel and B a kernel of size 1.
[[nodiscard]] std::pair<Shape, Shape> factor_sizes(Shape weight, bool transposed,
                                                   std::int64_t rank);

struct LoraFactors {
  /// The module's name in the file, after kPeftPrefix.
  std::string module;
  bool is_embedding = false;
  at::Tensor a{};
  at::Tensor b{};
};

class AdapterBuilder {
 public:
  /// Errors begin with `origin`, and those about the config with `config_origin`.
  AdapterBuilder(const ModuleTree& tree, std::string config, const std::string& config_origin,
                 std::string origin, bool trainable);

  [[nodiscard]] const LoraConfig& config() const { return config_; }

  /// The node of that name, or -1.
  [[nodiscard]] int find(const std::string& name) const;

  /// The node of the weight that LoRA adapts in a module, or -1.
  [[nodiscard]] int weight_in(int module) const;

  [[nodiscard]] bool is_embedding(int module) const;

  /// Whether the module's weight is [in, out], as far as its class and the config tell.
  [[nodiscard]] bool is_transposed(int module) const;

  void add_factors(int module, const LoraFactors& factors);

  /// With `unties`, a module that shares the tensor keeps the base's values.
  void add_replacement(int node, const std::string& key, const at::Tensor& values, bool unties);

  [[nodiscard]] Adapter finish() &&;

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail<CheckpointError>(origin_, ": ", parts...);
  }

 private:
  AdapterTarget& add_target(int node);
  /// The use that belongs to the modules that share this tensor, if any do.
  [[nodiscard]] std::optional<WeightUse> use_by_ties(int node, bool for_embedding) const;
  /// Whether factors of these shapes are for a weight that is [in, out].
  [[nodiscard]] bool orientation(int module, const LoraFactors& factors) const;

  const ModuleTree& tree_;
  LoraConfig config_;
  std::string origin_;
  bool trainable_;
  std::unordered_map<std::string_view, int> nodes_;
  AdapterState state_;
};

}  // namespace bigtorch::detail
