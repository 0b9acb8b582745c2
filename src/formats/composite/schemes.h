#pragma once

// The quantisation schemes that are decoded, each described in the terms of weight/scaled_codec.h.

#include <algorithm>
#include <stdexcept>

#include "bigtorch/detail/core/names.h"
#include "formats/composite/quantisation_config.h"
#include "weight/scaled_codec.h"

namespace bigtorch::detail {

/// Says why a weight stays as codes, though nothing shows that its file is damaged.
struct Undecodable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The tensors of a file that make up one quantised weight. A scheme takes those that it knows.
struct SchemeInput {
  const LazyTensors& tensors;
  /// What find_quantised_weights knows of the weight: its codes, and then its scales.
  const CompositeWeight& found;
  const QuantisationConfig& config;
  const std::string& origin;
  /// The name that the values get. The names of the other tensors mostly start with it.
  std::string name = found.name;
  std::vector<std::string> taken{};

  [[noreturn]] void damaged(const auto&... cause) const {
    fail<CheckpointError>("the quantised weight '", found.name, "' in ", origin,
                          " is damaged: ", cause...);
  }

  [[noreturn]] static void undecodable(const auto&... cause) { throw Undecodable(text(cause...)); }

  [[nodiscard]] LazyTensor take(const std::string& key) {
    const LazyTensor* tensor = tensors.find(key);
    if (tensor == nullptr || tensor->nbytes() == 0) damaged("'", key, "' is missing or empty");
    taken.push_back(key);
    return *tensor;
  }

  [[nodiscard]] LazyTensor take(const std::string& key, at::ScalarType dtype,
                                at::IntArrayRef sizes) {
    LazyTensor tensor = take(key);
    if (tensor.scalar_type() != dtype || tensor.sizes() != sizes) {
      damaged("'", key, "' is ", dtype_name(tensor.scalar_type()), tensor.sizes(), ", where ",
              dtype_name(dtype), sizes, " is expected");
    }
    return tensor;
  }

  /// "" among the methods allows a checkpoint without a config.
  void require_method(std::initializer_list<std::string_view> methods) const {
    if (std::find(methods.begin(), methods.end(), config.method) != methods.end()) return;
    if (!config.method.empty())
      undecodable("it is not supported with the quant_method '", config.method, "'");
    undecodable("its layout cannot be told without a config.json beside the checkpoint that has a ",
                "quantization_config with a quant_method");
  }
};

/// Throws Undecodable for a scheme that is unknown or ambiguous, and CheckpointError for damage.
[[nodiscard]] ScaledWeight describe_scheme(SchemeInput& input);

}  // namespace bigtorch::detail
