#pragma once

// Rotary position embeddings (RoPE): each pair of a head's dimensions turns with the position.

#include <torch/types.h>

#include <numbers>

#include "config.h"

namespace generate {

/// Llama 3 slows the long waves by `factor`, keeps the short ones, and blends those between.
inline torch::Tensor llama3_frequencies(const torch::Tensor& plain, const Config& config,
                                        const Config& rope, std::int64_t max_positions) {
  // transformers prefers the top-level value to the one beside the other RoPE settings.
  constexpr const char* kTrained = "original_max_position_embeddings";
  const std::int64_t trained = config.size_or(kTrained, rope.size_or(kTrained, max_positions));
  const auto low = rope.get<double>("low_freq_factor");
  const torch::Tensor turns = plain * (static_cast<double>(trained) / (2 * std::numbers::pi));
  const torch::Tensor kept =
      ((turns - low) / (rope.get<double>("high_freq_factor") - low)).clamp(0, 1);
  return (1 - kept) * plain / rope.get<double>("factor") + kept * plain;
}

/// The angle per position of each pair of dimensions.
inline torch::Tensor rope_frequencies(const Config& config, std::int64_t head_size,
                                      std::int64_t max_positions) {
  const Config older = config.child("rope_scaling");
  const Config newer = config.child("rope_parameters");
  const Config& rope = older.json().empty() ? newer : older;
  config.require("partial_rotary_factor", 1.0);
  rope.require("partial_rotary_factor", 1.0);
  const double theta = rope.get("rope_theta", config.get("rope_theta", 10000.0));
  torch::Tensor frequencies =
      1.0 / torch::pow(theta, torch::arange(0, head_size, 2, torch::kFloat) / head_size);
  const auto type = rope.get("rope_type", rope.get<std::string>("type", "default"));
  if (type == "llama3")
    frequencies = llama3_frequencies(frequencies, config, rope, max_positions);
  else if (type == "linear")
    frequencies = frequencies / rope.get<double>("factor");
  else if (type != "default")
    config.refuse("the RoPE type '" + type + "' is not implemented");
  // A GGUF file stores Llama 3's scaling as one divisor for each pair.
  if (rope.has("rope_freqs")) {
    const auto divisors = rope.get<std::vector<float>>("rope_freqs");
    if (std::ssize(divisors) != head_size / 2)
      rope.refuse("rope_freqs must hold one value for each pair of a head's dimensions");
    frequencies = frequencies / torch::tensor(divisors);
  }
  // The types that do not use these pay no heed to them.
  rope.ignore("factor low_freq_factor high_freq_factor original_max_position_embeddings");
  rope.refuse_unread();
  return frequencies;
}

/// Turns heads, as [batch, heads, positions, head size], by the angles of their positions.
class Rotation {
 public:
  /// `positions` are [batch or 1, positions].
  Rotation(const torch::Tensor& positions, const torch::Tensor& frequencies,
           torch::ScalarType dtype) {
    const torch::Tensor angles = positions.unsqueeze(1).unsqueeze(3) * frequencies;
    const torch::Tensor cos = angles.cos().to(dtype);
    const torch::Tensor sin = angles.sin().to(dtype);
    cos_ = torch::cat({cos, cos}, -1);
    sin_ = torch::cat({-sin, sin}, -1);
  }

  torch::Tensor operator()(const torch::Tensor& x) const {
    return x * cos_ + x.roll(x.size(-1) / 2, -1) * sin_;
  }

 private:
  torch::Tensor cos_;
  torch::Tensor sin_;
};

}  // namespace generate
