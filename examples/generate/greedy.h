#pragma once

// The rules that a model's files give for the choice of the next token. They apply to sampling too.

#include <torch/types.h>

#include <algorithm>
#include <limits>

#include "bpe.h"
#include "config.h"

namespace generate {

/// The settings that change greedy generation, with the meaning that transformers gives them.
struct GreedyRules {
  /// The tokens that end the text.
  Tokens stops{};
  /// Makes each token that is already in the text less likely. 1 does nothing.
  double repetition_penalty = 1;
  /// How many of the last tokens that applies to. Negative: all.
  std::int64_t penalty_span = -1;
  /// No run of this many tokens may come twice. 0: any may.
  std::int64_t no_repeat_ngram_size = 0;
  /// No stop token comes until the whole text, and the new part, are this long.
  std::int64_t min_length = 0;
  std::int64_t min_new_tokens = 0;
  /// Tokens that never come, and those that do not come first.
  Tokens suppressed{};
  Tokens suppressed_first{};

  /// The tokens that may not follow `text`, of which the last `made` tokens are new.
  [[nodiscard]] Tokens banned(const Tokens& text, std::int64_t made) const {
    Tokens tokens = suppressed;
    const auto ban = [&](const Tokens& more) {
      tokens.insert(tokens.end(), more.begin(), more.end());
    };
    if (made == 0) ban(suppressed_first);
    if (std::ssize(text) < min_length || made < min_new_tokens) ban(stops);
    if (const std::int64_t lead = no_repeat_ngram_size - 1; lead >= 0) {
      for (std::int64_t i = lead; i < std::ssize(text); ++i) {
        if (std::equal(text.end() - lead, text.end(), text.begin() + (i - lead)))
          tokens.push_back(text[i]);
      }
    }
    return tokens;
  }

  /// The scores of the tokens that may follow `text`, from one row of fp32 logits on the CPU.
  [[nodiscard]] torch::Tensor apply(torch::Tensor scores, const Tokens& text,
                                    std::int64_t made) const {
    if (repetition_penalty != 1 && penalty_span != 0) {
      const torch::Tensor seen = torch::tensor(text).slice(0, penalty_span < 0 ? 0 : -penalty_span);
      const torch::Tensor old = scores.index_select(0, seen);
      scores = scores.scatter(
          0, seen, torch::where(old < 0, old * repetition_penalty, old / repetition_penalty));
    }
    Tokens tokens = banned(text, made);
    std::erase_if(tokens, [&](std::int64_t token) { return token < 0 || token >= scores.numel(); });
    if (!tokens.empty())
      scores = scores.index_fill(0, torch::tensor(tokens), -std::numeric_limits<float>::infinity());
    return scores;
  }
};

inline double read_repetition_penalty(const Config& config, std::string_view key) {
  const double penalty = config.get(key, 1.0);
  if (penalty <= 0) config.refuse(Config::quote(key) + " must be above 0");
  return penalty;
}

/// Refuses the settings that would change greedy generation and are not implemented.
inline void refuse_other_strategies(const Config& config) {
  for (const char* key : {"num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale",
                          "encoder_repetition_penalty"})
    config.require(key, 1);
  for (const char* key : {"penalty_alpha", "encoder_no_repeat_ngram_size"}) config.require(key, 0);
  for (const char* key : {"remove_invalid_values", "token_healing"}) config.require(key, false);
  for (const char* key :
       {"bad_words_ids", "sequence_bias", "forced_bos_token_id", "forced_eos_token_id",
        "exponential_decay_length_penalty", "stop_strings", "max_time", "watermarking_config",
        "dola_layers", "constraints", "force_words_ids", "assistant_ensemble_weight"})
    config.require(key, nullptr);
  // Every other cache holds the same keys and values.
  if (config.get<std::string>("cache_implementation", "") == "quantized")
    config.require("cache_implementation", nullptr);
}

/// From a generation_config.json, or from a config.json that has none beside it.
inline GreedyRules read_greedy_rules(const Config& config) {
  refuse_other_strategies(config);
  // The command line sets the length. The rest are for sampling, beams, speed or bookkeeping.
  config.ignore(
      "max_length max_new_tokens do_sample temperature top_k top_p min_p top_h typical_p "
      "epsilon_cutoff eta_cutoff early_stopping length_penalty diversity_penalty low_memory "
      "renormalize_logits use_cache cache_config max_cache_len prefill_chunk_size compile_config "
      "disable_compile continuous_batching_config attn_implementation use_mtp is_assistant "
      "speculation_type num_assistant_tokens num_assistant_tokens_schedule "
      "assistant_confidence_threshold assistant_early_exit assistant_lookbehind target_lookbehind "
      "prompt_lookup_num_tokens max_matching_ngram_size output_attentions output_hidden_states "
      "output_scores output_logits return_dict_in_generate pad_token_id bos_token_id "
      "decoder_start_token_id chat_format trust_remote_code transformers_version "
      "_from_model_config _commit_hash");
  GreedyRules rules{.repetition_penalty = read_repetition_penalty(config, "repetition_penalty"),
                    .no_repeat_ngram_size = std::max(config.get("no_repeat_ngram_size", 0), 0),
                    .min_length = config.get("min_length", 0),
                    .min_new_tokens = config.get("min_new_tokens", 0),
                    .suppressed = config.get("suppress_tokens", Tokens()),
                    .suppressed_first = config.get("begin_suppress_tokens", Tokens())};
  // Where both are given, transformers drops min_length.
  if (config.has("min_new_tokens")) rules.min_length = 0;
  if (config.has("eos_token_id")) {
    rules.stops = config.raw("eos_token_id").is_array()
                      ? config.get<Tokens>("eos_token_id")
                      : Tokens{config.get<std::int64_t>("eos_token_id")};
  }
  return rules;
}

}  // namespace generate
