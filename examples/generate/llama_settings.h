#pragma once

// Mistral, Qwen2 and Qwen3 are Llama with small changes. This reads which ones a config asks for.

#include "attention.h"
#include "config.h"

namespace generate {

struct LlamaSettings {
  std::int64_t width = 0;
  std::int64_t inner = 0;
  std::int64_t heads = 0;
  /// The heads of keys and values, each of which serves several heads of queries.
  std::int64_t shared_heads = 0;
  std::int64_t head_size = 0;
  std::int64_t max_positions = 0;
  double epsilon = 0;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  /// Whether each head's queries and keys are normalised, as in Qwen3.
  bool head_norms = false;
  /// For each layer, how many positions a token attends to, or kWholeContext.
  std::vector<std::int64_t> windows{};
};

inline std::vector<std::int64_t> attention_windows(const Config& config, const std::string& type) {
  std::vector<std::int64_t> windows(config.size("num_hidden_layers", kMostLayers), kWholeContext);
  if (type == "llama") {
    refuse_sliding_window(config);
    return windows;
  }
  // A missing sliding_window is 4096, and a null one is none. Qwen must also switch it on.
  const bool is_qwen = type != "mistral";
  const bool is_null = config.mentions("sliding_window") && !config.has("sliding_window");
  const bool slides = (!is_qwen || config.get("use_sliding_window", false)) && !is_null;
  const std::int64_t first = is_qwen ? config.get("max_window_layers", 28) : 0;
  std::vector<std::string> kinds;
  kinds.reserve(windows.size());
  for (std::int64_t i = 0; i < std::ssize(windows); ++i)
    kinds.emplace_back(slides && i >= first ? "sliding_attention" : "full_attention");
  kinds = config.get("layer_types", kinds);
  if (kinds.size() != windows.size())
    config.refuse("layer_types must have one entry for each layer");
  for (std::size_t i = 0; i < kinds.size(); ++i) {
    if (kinds[i] == "full_attention") continue;
    if (kinds[i] != "sliding_attention")
      config.refuse(Config::quote(kinds[i]) + " in layer_types is not implemented");
    if (!slides) config.refuse("layer_types has sliding layers, but no sliding_window is in use");
    windows[i] = config.size_or("sliding_window", 4096);
  }
  return windows;
}

inline LlamaSettings read_llama_settings(const Config& config) {
  const auto type = config.get<std::string>("model_type");
  config.require("hidden_act", "silu");
  config.require("rope_interleaved", false);
  config.require("use_mrope", false);
  LlamaSettings settings{.width = config.size("hidden_size"),
                         .inner = config.size("intermediate_size"),
                         .heads = config.size("num_attention_heads"),
                         .epsilon = config.get("rms_norm_eps", 1e-6),
                         .head_norms = type == "qwen3",
                         .windows = attention_windows(config, type)};
  settings.shared_heads = config.size_or("num_key_value_heads", settings.heads);
  if (settings.heads % settings.shared_heads != 0)
    config.refuse("num_key_value_heads does not divide num_attention_heads");
  // The defaults are those of transformers' config classes.
  settings.head_size =
      config.size_or("head_dim", type == "qwen3" ? 128 : settings.width / settings.heads);
  if (settings.head_size == 0 || settings.head_size % 2 != 0)
    config.refuse("the head size must be even");
  settings.max_positions = config.size_or(
      "max_position_embeddings", type == "llama" ? 2048 : (type == "mistral" ? 131072 : 32768));
  if (type == "llama" || type == "qwen3")
    settings.output_bias = config.get("attention_bias", false);
  if (type == "llama") settings.mlp_bias = config.get("mlp_bias", false);
  settings.qkv_bias = settings.output_bias || type == "qwen2";
  return settings;
}

}  // namespace generate
