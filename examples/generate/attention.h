#pragma once

#include <map>

#include "cache.h"
#include "config.h"

namespace generate {

inline constexpr std::int64_t kMostLayers = 1024;

/// For a model that has no sliding window. transformers would still shorten its cache to one.
inline void refuse_sliding_window(const Config& config) {
  config.require("sliding_window", nullptr);
  for (const Config& kind : config.children("layer_types"))
    if (kind.json() != "full_attention") config.require("layer_types", nullptr);
}

inline torch::Tensor split_heads(const torch::Tensor& x, std::int64_t head_size) {
  return x.view({x.size(0), x.size(1), -1, head_size}).transpose(1, 2);
}

/// Causal attention for the layers of one forward pass, which share their masks.
class Attention {
 public:
  explicit Attention(Cache& cache) : cache_(cache) {}

  /// Each new position attends to the last `window` positions, itself included. The layers must
  /// call this in order. Returns [batch, positions, width].
  torch::Tensor operator()(const torch::Tensor& queries, const KeysAndValues& fresh,
                           std::int64_t window = kWholeContext) {
    const auto [keys, values] = cache_.append(layer_++, fresh, window);
    const std::int64_t count = queries.size(2);
    const bool is_square = count == keys.size(2) && count <= window;
    std::optional<torch::Tensor> mask;
    if (cache_.has_padding() || (count > 1 && !is_square)) {
      torch::Tensor& known = masks_[window];
      if (!known.defined()) known = make_mask(queries, keys.size(2), window);
      mask = known;
    }
    // For one position, the heads that share their keys can be one head's rows, which is faster.
    if (count == 1) {
      const auto rows = queries.reshape({keys.size(0), keys.size(1), -1, keys.size(3)});
      return at::scaled_dot_product_attention(rows, keys, values, mask)
          .reshape({keys.size(0), 1, -1});
    }
    return at::scaled_dot_product_attention(queries, keys, values, mask, /*dropout_p=*/0,
                                            /*is_causal=*/!mask, /*scale=*/std::nullopt,
                                            /*enable_gqa=*/queries.size(1) != keys.size(1))
        .transpose(1, 2)
        .flatten(2);
  }

 private:
  /// What to add to the scores of the queries for the last `total` slots.
  [[nodiscard]] torch::Tensor make_mask(const torch::Tensor& queries, std::int64_t total,
                                        std::int64_t window) const {
    const std::int64_t count = queries.size(2);
    const torch::Tensor slots = torch::arange(total, queries.options().dtype(torch::kLong));
    const torch::Tensor age = slots.slice(0, -count).unsqueeze(1) - slots;
    const torch::Tensor is_token = cache_.is_token(count, queries.device()).slice(1, -total);
    // Padding attends to itself, since a row of scores that are all masked would give NaN.
    const torch::Tensor seen = ((age > 0) & (age < window) & is_token.unsqueeze(1)) | (age == 0);
    return seen.unsqueeze(1).to(queries.scalar_type()).log();
  }

  Cache& cache_;
  std::size_t layer_ = 0;
  std::map<std::int64_t, torch::Tensor> masks_;
};

}  // namespace generate
