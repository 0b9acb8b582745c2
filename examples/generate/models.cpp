#include "models.h"

#include <map>

#include "gpt2.h"
#include "llama.h"

namespace generate {
namespace {

/// The keys that transformers reads from the config of any model.
void check_common_keys(const Config& config) {
  config.require("is_causal", true);
  config.require("is_encoder_decoder", false);
  config.require("add_cross_attention", false);
  config.require("pruned_heads", nlohmann::json::object());
  for (const char* key : {"per_layer_config", "attention_chunk_size", "kv_sharing_modes",
                          "num_kv_shared_layers", "fusion_config", "text_config", "decoder"})
    config.require(key, nullptr);
  if (config.child("auto_map").has("AutoModelForCausalLM"))
    config.refuse("auto_map names Python code for the model, which cannot be run");
  // The library reads these when it opens the weights.
  config.ignore("transformers_weights quantization_config");
  // These are for training, for other heads and tasks, for the tokenizer, or for bookkeeping.
  config.ignore(
      "initializer_range attention_dropout attn_pdrop embd_pdrop resid_pdrop pretraining_tp "
      "gradient_checkpointing chunk_size_feed_forward summary_type summary_use_proj "
      "summary_activation summary_proj_to_labels summary_first_dropout id2label label2id "
      "_num_labels problem_type task_specific_params n_ctx bos_token_id eos_token_id pad_token_id "
      "tokenizer_class use_cache return_dict output_attentions output_hidden_states "
      "attn_implementation _attn_implementation_autoset _name_or_path transformers_version "
      "transformers.js_config is_llama_config");
}

}  // namespace

std::shared_ptr<LanguageModel> make_model(const Config& config) {
  const std::map<std::string, std::string> classes{{"gpt2", "GPT2LMHeadModel"},
                                                   {"llama", "LlamaForCausalLM"},
                                                   {"mistral", "MistralForCausalLM"},
                                                   {"qwen2", "Qwen2ForCausalLM"},
                                                   {"qwen3", "Qwen3ForCausalLM"}};
  const auto type = config.get<std::string>("model_type");
  if (!classes.contains(type)) {
    config.refuse("the model type " + Config::quote(type) +
                  " is not implemented; gpt2, llama, mistral, qwen2 and qwen3 are. Export it with "
                  "bigtorch_export.py, and give that file to --program");
  }
  config.require("architectures", nlohmann::json::array({classes.at(type)}));
  check_common_keys(config);
  if (type == "gpt2") return std::make_shared<Gpt2>(config);
  return std::make_shared<Llama>(config);
}

}  // namespace generate
