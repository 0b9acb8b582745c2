#pragma once

// The models in this folder are plain LibTorch modules: nothing in them knows of bigtorch.

#include <torch/nn.h>

#include <vector>

namespace generate {

inline constexpr std::int64_t kMostLayers = 1024;

/// One layer's keys and values so far, as [batch, heads, positions, head size].
struct LayerCache {
  torch::Tensor keys;
  torch::Tensor values;
};

struct Cache {
  std::vector<LayerCache> layers;
  std::int64_t length = 0;
};

/// Causal attention of the new positions over all so far. Returns [batch, positions, width].
inline torch::Tensor attend(const torch::Tensor& queries, const torch::Tensor& keys,
                            const torch::Tensor& values, LayerCache& cache) {
  const bool first = !cache.keys.defined();
  cache.keys = first ? keys : torch::cat({cache.keys, keys}, 2);
  cache.values = first ? values : torch::cat({cache.values, values}, 2);
  const std::int64_t fresh = queries.size(2);
  std::optional<torch::Tensor> mask;
  if (!first && fresh > 1)
    mask = torch::ones({fresh, cache.keys.size(2)}, torch::kBool).tril(cache.keys.size(2) - fresh);
  return at::scaled_dot_product_attention(
             queries, cache.keys, cache.values, mask, /*dropout_p=*/0, /*is_causal=*/first,
             /*scale=*/std::nullopt, /*enable_gqa=*/queries.size(1) != keys.size(1))
      .transpose(1, 2)
      .flatten(2);
}

inline torch::Tensor split_heads(const torch::Tensor& x, std::int64_t head_size) {
  return x.unflatten(2, {-1, head_size}).transpose(1, 2);
}

class LanguageModel : public torch::nn::Module {
 public:
  /// The logits after the last of `tokens`, which are [batch, positions] and follow the cache.
  virtual torch::Tensor forward(const torch::Tensor& tokens, Cache& cache) = 0;

  std::int64_t vocab_size = 0;
  std::int64_t max_positions = 0;
};

}  // namespace generate
