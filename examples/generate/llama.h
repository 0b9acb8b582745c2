#pragma once

#include <numbers>

#include "config.h"
#include "language_model.h"

namespace generate {

class RmsNorm : public torch::nn::Module {
 public:
  explicit RmsNorm(const Config& config)
      : weight_(register_parameter("weight", torch::ones({config.size("hidden_size")}))),
        epsilon_(config.get("rms_norm_eps", 1e-6)) {}

  torch::Tensor forward(const torch::Tensor& x) {
    const torch::Tensor wide = x.to(torch::kFloat);
    return weight_ *
           (wide * torch::rsqrt(wide.square().mean(-1, true) + epsilon_)).to(x.scalar_type());
  }

 private:
  torch::Tensor weight_;
  double epsilon_;
};

inline std::int64_t llama_head_size(const Config& config) {
  const std::int64_t size = config.has("head_dim")
                                ? config.size("head_dim")
                                : config.size("hidden_size") / config.size("num_attention_heads");
  if (size == 0 || size % 2 != 0) config.refuse("the head size must be even");
  return size;
}

/// The angle per position of each pair of dimensions.
inline torch::Tensor rope_frequencies(const Config& config) {
  const Config rope = config.child(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  config.require("partial_rotary_factor", 1.0);
  rope.require("partial_rotary_factor", 1.0);
  const std::int64_t size = llama_head_size(config);
  const double theta = rope.get("rope_theta", config.get("rope_theta", 10000.0));
  torch::Tensor plain = 1.0 / torch::pow(theta, torch::arange(0, size, 2, torch::kFloat) / size);
  const auto type = rope.get("rope_type", rope.get<std::string>("type", "default"));
  if (type == "default") return plain;
  if (type != "llama3") config.refuse("the RoPE type '" + type + "' is not implemented");
  // Llama 3 slows the long waves by `factor`, keeps the short ones, and blends those between.
  const auto low = rope.get<double>("low_freq_factor");
  const torch::Tensor turns =
      plain * (rope.get<double>("original_max_position_embeddings") / (2 * std::numbers::pi));
  const torch::Tensor kept =
      ((turns - low) / (rope.get<double>("high_freq_factor") - low)).clamp(0, 1);
  return (1 - kept) * plain / rope.get<double>("factor") + kept * plain;
}

struct Rotation {
  torch::Tensor cos;
  torch::Tensor sin;

  torch::Tensor operator()(const torch::Tensor& x) const {
    const auto halves = x.chunk(2, -1);
    return x * cos + torch::cat({-halves[1], halves[0]}, -1) * sin;
  }
};

class LlamaLayer : public torch::nn::Module {
 public:
  explicit LlamaLayer(const Config& config) : head_size_(llama_head_size(config)) {
    const std::int64_t width = config.size("hidden_size");
    const std::int64_t inner = config.size("intermediate_size");
    const std::int64_t heads = config.size("num_attention_heads");
    const std::int64_t shared_heads =
        config.has("num_key_value_heads") ? config.size("num_key_value_heads") : heads;
    if (heads % shared_heads != 0)
      config.refuse("num_key_value_heads does not divide num_attention_heads");
    const auto linear = [&](std::int64_t in, std::int64_t out, const char* bias) {
      return torch::nn::Linear(torch::nn::LinearOptions(in, out).bias(config.get(bias, false)));
    };
    const auto attn = register_module("self_attn", std::make_shared<torch::nn::Module>());
    q_ = attn->register_module("q_proj", linear(width, heads * head_size_, "attention_bias"));
    k_ =
        attn->register_module("k_proj", linear(width, shared_heads * head_size_, "attention_bias"));
    v_ =
        attn->register_module("v_proj", linear(width, shared_heads * head_size_, "attention_bias"));
    o_ = attn->register_module("o_proj", linear(heads * head_size_, width, "attention_bias"));
    const auto mlp = register_module("mlp", std::make_shared<torch::nn::Module>());
    gate_ = mlp->register_module("gate_proj", linear(width, inner, "mlp_bias"));
    up_ = mlp->register_module("up_proj", linear(width, inner, "mlp_bias"));
    down_ = mlp->register_module("down_proj", linear(inner, width, "mlp_bias"));
    attn_norm_ = register_module("input_layernorm", std::make_shared<RmsNorm>(config));
    mlp_norm_ = register_module("post_attention_layernorm", std::make_shared<RmsNorm>(config));
  }

  torch::Tensor forward(torch::Tensor x, const Rotation& rotate, LayerCache& cache) {
    torch::Tensor normed = attn_norm_->forward(x);
    const torch::Tensor queries = rotate(split_heads(q_(normed), head_size_));
    const torch::Tensor keys = rotate(split_heads(k_(normed), head_size_));
    x = x + o_(attend(queries, keys, split_heads(v_(normed), head_size_), cache));
    normed = mlp_norm_->forward(x);
    const torch::Tensor gate = torch::silu(gate_(normed));
    return x + down_(gate * up_(normed));
  }

 private:
  std::int64_t head_size_;
  torch::nn::Linear q_{nullptr}, k_{nullptr}, v_{nullptr}, o_{nullptr}, gate_{nullptr},
      up_{nullptr}, down_{nullptr};
  std::shared_ptr<RmsNorm> attn_norm_, mlp_norm_;
};

class Llama : public LanguageModel {
 public:
  explicit Llama(const Config& config) {
    config.require("architectures", {"LlamaForCausalLM"});
    config.require("hidden_act", "silu");
    config.require("rope_interleaved", false);
    config.require("sliding_window", nullptr);
    const std::int64_t width = config.size("hidden_size");
    vocab_size = config.size("vocab_size");
    max_positions =
        config.has("max_position_embeddings") ? config.size("max_position_embeddings") : 2048;

    const auto model = register_module("model", std::make_shared<torch::nn::Module>());
    embed_ = model->register_module("embed_tokens", torch::nn::Embedding(vocab_size, width));
    layers_ = model->register_module("layers", torch::nn::ModuleList());
    for (std::int64_t i = 0; i < config.size("num_hidden_layers", kMostLayers); ++i)
      layers_->push_back(std::make_shared<LlamaLayer>(config));
    norm_ = model->register_module("norm", std::make_shared<RmsNorm>(config));
    frequencies_ = model->register_buffer("inv_freq", rope_frequencies(config));
    lm_head_ = register_module(
        "lm_head", torch::nn::Linear(torch::nn::LinearOptions(width, vocab_size).bias(false)));
    if (config.get("tie_word_embeddings", false)) lm_head_->weight = embed_->weight;
  }

  torch::Tensor forward(const torch::Tensor& tokens, Cache& cache) override {
    torch::Tensor x = embed_(tokens);
    const torch::Tensor positions =
        torch::arange(cache.length, cache.length + tokens.size(1), torch::kFloat);
    const torch::Tensor angles = torch::outer(positions, frequencies_).repeat({1, 2});
    const Rotation rotate{angles.cos().to(x.scalar_type()), angles.sin().to(x.scalar_type())};
    cache.layers.resize(layers_->size());
    for (std::size_t i = 0; i < layers_->size(); ++i)
      x = layers_->at<LlamaLayer>(i).forward(x, rotate, cache.layers[i]);
    cache.length += tokens.size(1);
    return lm_head_(norm_->forward(x.select(1, -1)));
  }

 private:
  torch::nn::Embedding embed_{nullptr};
  torch::nn::ModuleList layers_{nullptr};
  std::shared_ptr<RmsNorm> norm_;
  torch::Tensor frequencies_;
  torch::nn::Linear lm_head_{nullptr};
};

}  // namespace generate
