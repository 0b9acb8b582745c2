#pragma once

// The models in this folder are plain LibTorch modules: nothing in them knows of bigtorch.

#include <torch/nn.h>

#include <limits>
#include <vector>

#include "config.h"

namespace generate {

inline constexpr std::int64_t kMostLayers = 1024;
/// The window of a layer that attends to every earlier position.
inline constexpr std::int64_t kWholeContext = std::numeric_limits<std::int32_t>::max();

/// For a model that has no sliding window. transformers would still shorten its cache to one.
inline void refuse_sliding_window(const Config& config) {
  config.require("sliding_window", nullptr);
  for (const Config& kind : config.children("layer_types"))
    if (kind.json() != "full_attention") config.require("layer_types", nullptr);
}

/// One layer's keys and values so far, as [batch, heads, positions, head size].
struct LayerCache {
  torch::Tensor keys;
  torch::Tensor values;
};

struct Cache {
  std::vector<LayerCache> layers;
  std::int64_t length = 0;
};

/// Causal attention of each new position over the last `window` positions, itself included.
/// Returns [batch, positions, width].
inline torch::Tensor attend(const torch::Tensor& queries, torch::Tensor keys, torch::Tensor values,
                            LayerCache& cache, std::int64_t window = kWholeContext) {
  if (cache.keys.defined()) {
    keys = torch::cat({cache.keys, keys}, 2);
    values = torch::cat({cache.values, values}, 2);
  }
  const std::int64_t fresh = queries.size(2);
  const std::int64_t total = keys.size(2);
  const std::int64_t past = total - fresh;
  cache = {keys, values};
  // The next position sees only this many earlier ones, so the rest are dropped.
  if (const std::int64_t kept = window - 1; total > kept)
    cache = {keys.narrow(2, total - kept, kept), values.narrow(2, total - kept, kept)};
  std::optional<torch::Tensor> mask;
  if (total > window || (past > 0 && fresh > 1))
    mask = torch::ones({fresh, total}, torch::kBool)
               .tril(past)
               .triu(past - std::min(window, total) + 1);
  return at::scaled_dot_product_attention(
             queries, keys, values, mask, /*dropout_p=*/0, /*is_causal=*/past == 0 && !mask,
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
