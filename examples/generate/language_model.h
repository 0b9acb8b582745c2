#pragma once

// The models in this folder are plain LibTorch modules: nothing in them knows of bigtorch.

#include <torch/nn.h>

#include "cache.h"

namespace generate {

class LanguageModel : public torch::nn::Module {
 public:
  /// `tokens` are int64 [batch, count] on the CPU, and follow the cache's slots. The cache says
  /// which of them are padding. Adds them to the cache, and returns the logits after each of the
  /// `last` last ones as [batch, last, vocabulary], on any device.
  virtual torch::Tensor forward(const torch::Tensor& tokens, Cache& cache, std::int64_t last) = 0;

  /// The module whose tensors have the checkpoint's names.
  virtual torch::nn::Module& weights() { return *this; }

  std::int64_t vocab_size = 0;
  std::int64_t max_positions = 0;
};

}  // namespace generate
