#pragma once

#include "attention.h"
#include "language_model.h"
#include "llama_settings.h"
#include "rope.h"

namespace generate {

class RmsNorm : public torch::nn::Module {
 public:
  RmsNorm(std::int64_t size, double epsilon)
      : weight_(register_parameter("weight", torch::ones({size}))), epsilon_(epsilon) {}

  torch::Tensor forward(const torch::Tensor& x) {
    // transformers rounds to the dtype of `x` before it applies the weight.
    return weight_ * at::rms_norm(x, weight_.sizes(), std::nullopt, epsilon_);
  }

 private:
  torch::Tensor weight_;
  double epsilon_;
};

class LlamaLayer : public torch::nn::Module {
 public:
  LlamaLayer(const LlamaSettings& settings, std::int64_t window)
      : head_size_(settings.head_size), window_(window) {
    const auto linear = [](std::int64_t in, std::int64_t out, bool bias) {
      return torch::nn::Linear(torch::nn::LinearOptions(in, out).bias(bias));
    };
    const auto norm = [&](std::int64_t size) {
      return std::make_shared<RmsNorm>(size, settings.epsilon);
    };
    const std::int64_t width = settings.width;
    const std::int64_t queries = settings.heads * head_size_;
    const std::int64_t keys = settings.shared_heads * head_size_;
    const auto attn = register_module("self_attn", std::make_shared<torch::nn::Module>());
    q_ = attn->register_module("q_proj", linear(width, queries, settings.qkv_bias));
    k_ = attn->register_module("k_proj", linear(width, keys, settings.qkv_bias));
    v_ = attn->register_module("v_proj", linear(width, keys, settings.qkv_bias));
    o_ = attn->register_module("o_proj", linear(queries, width, settings.output_bias));
    if (settings.head_norms) {
      q_norm_ = attn->register_module("q_norm", norm(head_size_));
      k_norm_ = attn->register_module("k_norm", norm(head_size_));
    }
    const auto mlp = register_module("mlp", std::make_shared<torch::nn::Module>());
    gate_ = mlp->register_module("gate_proj", linear(width, settings.inner, settings.mlp_bias));
    up_ = mlp->register_module("up_proj", linear(width, settings.inner, settings.mlp_bias));
    down_ = mlp->register_module("down_proj", linear(settings.inner, width, settings.mlp_bias));
    attn_norm_ = register_module("input_layernorm", norm(width));
    mlp_norm_ = register_module("post_attention_layernorm", norm(width));
  }

  /// Returns only the `last` last positions.
  torch::Tensor forward(torch::Tensor x, const Rotation& rotate, Attention& attend,
                        std::int64_t last) {
    const auto rotated_heads = [&](const torch::Tensor& projected, RmsNorm* norm) {
      const torch::Tensor heads = split_heads(projected, head_size_);
      return rotate(norm != nullptr ? norm->forward(heads) : heads);
    };
    torch::Tensor normed = attn_norm_->forward(x);
    const torch::Tensor queries = rotated_heads(q_(normed), q_norm_.get());
    const torch::Tensor keys = rotated_heads(k_(normed), k_norm_.get());
    torch::Tensor attended = attend(queries, {keys, split_heads(v_(normed), head_size_)}, window_);
    if (last < x.size(1)) {
      x = x.slice(1, -last);
      attended = attended.slice(1, -last);
    }
    x = x + o_(attended);
    normed = mlp_norm_->forward(x);
    const torch::Tensor gate = torch::silu(gate_(normed));
    return x + down_(gate * up_(normed));
  }

 private:
  std::int64_t head_size_;
  std::int64_t window_;
  torch::nn::Linear q_{nullptr}, k_{nullptr}, v_{nullptr}, o_{nullptr}, gate_{nullptr},
      up_{nullptr}, down_{nullptr};
  std::shared_ptr<RmsNorm> attn_norm_, mlp_norm_, q_norm_, k_norm_;
};

/// Llama, Mistral, Qwen2 or Qwen3.
class Llama : public LanguageModel {
 public:
  explicit Llama(const Config& config) {
    const LlamaSettings settings = read_llama_settings(config);
    const std::int64_t width = settings.width;
    vocab_size = config.size("vocab_size");
    max_positions = settings.max_positions;

    const auto model = register_module("model", std::make_shared<torch::nn::Module>());
    embed_ = model->register_module("embed_tokens", torch::nn::Embedding(vocab_size, width));
    layers_ = model->register_module("layers", torch::nn::ModuleList());
    for (const std::int64_t window : settings.windows)
      layers_->push_back(std::make_shared<LlamaLayer>(settings, window));
    norm_ = model->register_module("norm", std::make_shared<RmsNorm>(width, settings.epsilon));
    frequencies_ = model->register_buffer(
        "inv_freq", rope_frequencies(config, settings.head_size, max_positions));
    lm_head_ = register_module(
        "lm_head", torch::nn::Linear(torch::nn::LinearOptions(width, vocab_size).bias(false)));
    if (config.get("tie_word_embeddings", false)) lm_head_->weight = embed_->weight;
  }

  torch::Tensor forward(const torch::Tensor& tokens, Cache& cache, std::int64_t last) override {
    const std::int64_t count = tokens.size(1);
    torch::Tensor x = embed_(tokens);
    const Rotation rotate(cache.positions(count, x.device()), frequencies_, x.scalar_type());
    Attention attend(cache);
    for (std::size_t i = 0; i < layers_->size(); ++i) {
      const bool is_final = i + 1 == layers_->size();
      x = layers_->at<LlamaLayer>(i).forward(x, rotate, attend, is_final ? last : count);
    }
    cache.length += count;
    return lm_head_(norm_->forward(x));
  }

 private:
  torch::nn::Embedding embed_{nullptr};
  torch::nn::ModuleList layers_{nullptr};
  std::shared_ptr<RmsNorm> norm_;
  torch::Tensor frequencies_;
  torch::nn::Linear lm_head_{nullptr};
};

}  // namespace generate
