#pragma once

// What an adapter is made of.

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "bigtorch/adapter.h"
#include "bigtorch/detail/core/torch_internals.h"

namespace bigtorch::detail {

/// What an op does with a weight.
enum class WeightUse : std::uint8_t { kProduct, kLookup, kOther };

/// One tensor of the model, and what an adapter does to it.
struct AdapterTarget {
  std::string name;
  WeakTensor weight;
  /// The use that stays as it is in the base model. A head and an embedding may share one weight,
  /// and only what an op does with it tells which of the two modules is running.
  std::optional<WeightUse> exempt{};

  /// LoRA's factors, in PEFT's shapes, or undefined. The weight gains scale × b × a.
  at::Tensor a{};
  at::Tensor b{};
  double scale = 1;
  /// Whether the weight is [in, out], so that it gains the transpose of that.
  bool transposed = false;
  bool is_embedding = false;

  /// Values that take the place of the weight's own, or undefined.
  at::Tensor replacement{};
};

/// It does not change once it is made, except for the values of its tensors.
struct AdapterState {
  std::vector<AdapterTarget> targets;
  /// By their keys in PEFT's file.
  StateDict tensors;
  /// The text of adapter_config.json.
  std::string config;
  double dropout = 0;
  /// All the tensors of the model, which tell whether another adapter is for the same one.
  std::unordered_map<const c10::TensorImpl*, WeakTensor> model;
};

}  // namespace bigtorch::detail
