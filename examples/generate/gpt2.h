#pragma once

#include "attention.h"
#include "config.h"
#include "language_model.h"

namespace generate {

/// GPT-2's linear layer, whose weight is [in, out].
class Conv1D : public torch::nn::Module {
 public:
  Conv1D(std::int64_t in, std::int64_t out)
      : weight_(register_parameter("weight", torch::empty({in, out}).normal_(0, 0.02))),
        bias_(register_parameter("bias", torch::zeros({out}))) {}

  torch::Tensor forward(const torch::Tensor& x) {
    return torch::addmm(bias_, x.flatten(0, 1), weight_).view({x.size(0), x.size(1), -1});
  }

 private:
  torch::Tensor weight_;
  torch::Tensor bias_;
};

inline torch::nn::LayerNorm gpt2_norm(const Config& config) {
  return torch::nn::LayerNorm(torch::nn::LayerNormOptions({config.size("n_embd")})
                                  .eps(config.get("layer_norm_epsilon", 1e-5)));
}

class Gpt2Block : public torch::nn::Module {
 public:
  explicit Gpt2Block(const Config& config)
      : head_size_(config.size("n_embd") / config.size("n_head")) {
    const std::int64_t width = config.size("n_embd");
    const std::int64_t inner = config.size_or("n_inner", 4 * width);
    ln_1_ = register_module("ln_1", gpt2_norm(config));
    const auto attn = register_module("attn", std::make_shared<torch::nn::Module>());
    c_attn_ = attn->register_module("c_attn", std::make_shared<Conv1D>(width, 3 * width));
    attn_proj_ = attn->register_module("c_proj", std::make_shared<Conv1D>(width, width));
    ln_2_ = register_module("ln_2", gpt2_norm(config));
    const auto mlp = register_module("mlp", std::make_shared<torch::nn::Module>());
    c_fc_ = mlp->register_module("c_fc", std::make_shared<Conv1D>(width, inner));
    mlp_proj_ = mlp->register_module("c_proj", std::make_shared<Conv1D>(inner, width));
  }

  torch::Tensor forward(torch::Tensor x, Attention& attend) {
    const auto qkv = split_heads(c_attn_->forward(ln_1_(x)), head_size_).chunk(3, 1);
    x = x + attn_proj_->forward(attend(qkv[0], {qkv[1], qkv[2]}));
    return x + mlp_proj_->forward(torch::gelu(c_fc_->forward(ln_2_(x)), "tanh"));
  }

 private:
  std::int64_t head_size_;
  torch::nn::LayerNorm ln_1_{nullptr}, ln_2_{nullptr};
  std::shared_ptr<Conv1D> c_attn_, attn_proj_, c_fc_, mlp_proj_;
};

class Gpt2 : public LanguageModel {
 public:
  explicit Gpt2(const Config& config) {
    config.require("activation_function", "gelu_new");
    config.require("scale_attn_weights", true);
    config.require("scale_attn_by_inverse_layer_idx", false);
    config.require("reorder_and_upcast_attn", false);
    refuse_sliding_window(config);
    // transformers takes each of these as another name for one of GPT-2's own keys.
    config.require("hidden_size", config.size("n_embd"));
    config.require("num_attention_heads", config.size("n_head"));
    config.require("num_hidden_layers", config.size("n_layer"));
    config.require("max_position_embeddings", config.size("n_positions"));
    const std::int64_t width = config.size("n_embd");
    if (width % config.size("n_head") != 0) config.refuse("n_head does not divide n_embd");
    vocab_size = config.size("vocab_size");
    max_positions = config.size("n_positions");

    const auto transformer = register_module("transformer", std::make_shared<torch::nn::Module>());
    wte_ = transformer->register_module("wte", torch::nn::Embedding(vocab_size, width));
    wpe_ = transformer->register_module("wpe", torch::nn::Embedding(max_positions, width));
    blocks_ = transformer->register_module("h", torch::nn::ModuleList());
    for (std::int64_t i = 0; i < config.size("n_layer", kMostLayers); ++i)
      blocks_->push_back(std::make_shared<Gpt2Block>(config));
    ln_f_ = transformer->register_module("ln_f", gpt2_norm(config));
    lm_head_ = register_module(
        "lm_head", torch::nn::Linear(torch::nn::LinearOptions(width, vocab_size).bias(false)));
    if (config.get("tie_word_embeddings", true)) lm_head_->weight = wte_->weight;
  }

  torch::Tensor forward(const torch::Tensor& tokens, Cache& cache, std::int64_t last) override {
    // A streamed table is asked for its rows on the CPU, so the positions are made there.
    torch::Tensor x = wte_(tokens) + wpe_(cache.positions(tokens.size(1), torch::kCPU));
    Attention attend(cache);
    for (const auto& block : *blocks_) x = block->as<Gpt2Block>()->forward(x, attend);
    cache.length += tokens.size(1);
    return lm_head_(ln_f_(x.slice(1, -last)));
  }

 private:
  torch::nn::Embedding wte_{nullptr}, wpe_{nullptr};
  torch::nn::ModuleList blocks_{nullptr};
  torch::nn::LayerNorm ln_f_{nullptr};
  torch::nn::Linear lm_head_{nullptr};
};

}  // namespace generate
