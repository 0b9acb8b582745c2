// Turns a GGUF file's metadata into the config.json and tokenizer.json that it stands for.

#include <bigtorch/checkpoint/checkpoint.h>

#include <algorithm>
#include <array>

#include "model_files.h"

namespace generate {
namespace {

/// How text is cut into words, for one value of tokenizer.ggml.pre.
struct PreTokenizer {
  std::vector<std::string_view> names;
  const char* pattern;
  /// Whether GPT-2's pattern then cuts each piece again.
  bool then_gpt2;
  /// Llama 3 and its like take a word that is in the vocabulary whole, and begin with BOS.
  bool like_llama3;
};

PreTokenizer find_pre_tokenizer(const Config& metadata) {
  const std::array<PreTokenizer, 5> known{{
      {{"gpt-2"}, nullptr, true, false},
      {{"smollm"}, R"(\p{N})", true, false},
      {{"llama-bpe", "llama3", "llama-v3"},
       R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
       R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
       false,
       true},
      {{"qwen2", "deepseek-r1-qwen"},
       R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
       R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
       false,
       false},
      {{"tekken"},
       R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
       R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
       R"(|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
       false,
       true},
  }};
  const auto name = metadata.get<std::string>("tokenizer.ggml.pre");
  for (const PreTokenizer& entry : known)
    if (std::count(entry.names.begin(), entry.names.end(), name) > 0) return entry;
  metadata.refuse("the pre-tokenizer " + Config::quote(name) +
                  " of tokenizer.ggml.pre is not implemented; use --token-ids");
}

nlohmann::json pre_tokenizer_json(const PreTokenizer& pre) {
  nlohmann::json steps = nlohmann::json::array();
  if (pre.pattern != nullptr)
    steps.push_back({{"type", "Split"}, {"pattern", {{"Regex", pre.pattern}}}});
  steps.push_back({{"type", "ByteLevel"}, {"use_regex", pre.then_gpt2}});
  return {{"type", "Sequence"}, {"pretokenizers", steps}};
}

nlohmann::json template_json(const Config& metadata, bool bos_by_default) {
  nlohmann::json step{{"type", "TemplateProcessing"}};
  const auto add_if_asked = [&](const std::string& name, bool by_default) {
    if (!metadata.get("tokenizer.ggml.add_" + name + "_token", by_default)) return;
    step["single"].push_back({{"SpecialToken", {{"id", name}}}});
    step["special_tokens"][name]["ids"].push_back(
        metadata.get<std::int64_t>("tokenizer.ggml." + name + "_token_id"));
  };
  add_if_asked("bos", bos_by_default);
  step["single"].push_back({{"Sequence", {{"id", "A"}}}});
  add_if_asked("eos", false);
  return step;
}

/// The keys under `prefix` that nothing has read are refused.
void refuse_unread_under(const Config& metadata, const std::string& prefix) {
  for (const std::string& key : metadata.unread()) {
    // An id only gives a token a role, as for filling in the middle.
    if (key.starts_with(prefix) && !key.ends_with("_token_id")) metadata.require(key, nullptr);
  }
}

Tokenizer gguf_tokenizer(const Config& metadata) {
  if (const auto model = metadata.get<std::string>("tokenizer.ggml.model"); model != "gpt2") {
    metadata.refuse("its tokenizer.ggml.model is " + Config::quote(model) +
                    ", and only byte-level BPE ('gpt2') is implemented; use --token-ids");
  }
  const PreTokenizer pre = find_pre_tokenizer(metadata);
  nlohmann::json file{{"pre_tokenizer", pre_tokenizer_json(pre)},
                      {"post_processor", template_json(metadata, pre.like_llama3)}};
  if (metadata.get("tokenizer.ggml.normalizer.nfc", false)) file["normalizer"]["type"] = "NFC";
  file["model"] = {{"merges", metadata.raw("tokenizer.ggml.merges")},
                   {"ignore_merges", pre.like_llama3}};

  constexpr std::int64_t kNormal = 1, kUnknown = 2, kControl = 3, kUserDefined = 4;
  const auto texts = metadata.get<std::vector<std::string>>("tokenizer.ggml.tokens");
  const auto types = metadata.get("tokenizer.ggml.token_type", Tokens(texts.size(), kNormal));
  if (types.size() != texts.size())
    metadata.refuse("tokenizer.ggml.token_type and tokenizer.ggml.tokens differ in length");
  nlohmann::json vocabulary = nlohmann::json::object();
  for (std::size_t id = 0; id < texts.size(); ++id) {
    vocabulary[texts[id]] = id;
    if (types[id] == kUnknown || types[id] == kControl || types[id] == kUserDefined)
      file["added_tokens"].push_back({{"content", texts[id]}, {"normalized", false}});
  }
  file["model"]["vocab"] = std::move(vocabulary);

  for (const char* key : {"add_space_prefix", "remove_extra_whitespaces", "add_sep_token",
                          "normalizer.lowercase", "normalizer.strip_accents"})
    metadata.require(std::string("tokenizer.ggml.") + key, false);
  metadata.ignore(
      "tokenizer.ggml.scores tokenizer.ggml.token_type_count tokenizer.ggml.clean_spaces");
  refuse_unread_under(metadata, "tokenizer.ggml.");
  return Tokenizer(metadata.within(std::move(file)));
}

nlohmann::json rope_json(const Config& metadata, const std::string& prefix,
                         const bigtorch::Checkpoint& checkpoint) {
  const double factor =
      metadata.get(prefix + "rope.scaling.factor", metadata.get(prefix + "rope.scale_linear", 0.0));
  // As in llama.cpp, a factor without a type is linear, and a factor of 0 means none.
  auto type = metadata.get<std::string>(prefix + "rope.scaling.type", "linear");
  if (type == "none" || (type == "linear" && factor == 0)) type = "default";
  if (type != "default" && type != "linear")
    metadata.require(prefix + "rope.scaling.type", nullptr);
  metadata.ignore(prefix + "rope.scaling.original_context_length");
  metadata.ignore(prefix + "rope.scaling.finetuned");
  nlohmann::json rope{{"rope_type", type},
                      {"factor", factor},
                      {"rope_theta", metadata.get(prefix + "rope.freq_base", 10000.0)}};
  if (const bigtorch::LazyTensor* stored = checkpoint.tensors().find("rope_freqs.weight")) {
    if (c10::multiply_integers(stored->sizes()) > 1 << 16)
      metadata.refuse("rope_freqs.weight is too large for any head");
    const torch::Tensor divisors = stored->read().to(torch::kFloat).contiguous();
    const float* values = divisors.data_ptr<float>();
    rope["rope_freqs"] = std::vector<float>(values, values + divisors.numel());
  }
  return rope;
}

nlohmann::json config_json(const Config& metadata, const bigtorch::Checkpoint& checkpoint) {
  const auto type = metadata.get<std::string>("general.architecture");
  if (type != "llama" && type != "qwen2" && type != "qwen3") {
    metadata.refuse("the architecture " + Config::quote(type) +
                    " is not implemented; llama (which includes Mistral), qwen2 and qwen3 are");
  }
  const std::string prefix = type + ".";
  const auto holds = [&](const char* name) { return checkpoint.tensors().find(name) != nullptr; };
  const std::int64_t width = metadata.size(prefix + "embedding_length");
  const std::int64_t heads = metadata.size(prefix + "attention.head_count");
  const std::int64_t head_size = metadata.size_or(prefix + "attention.key_length", width / heads);
  const auto embedding_shape = checkpoint.at("model.embed_tokens.weight").sizes();
  if (embedding_shape.size() != 2) metadata.refuse("token_embd.weight is not a matrix");
  nlohmann::json config{
      {"model_type", type},
      {"vocab_size", metadata.size_or(prefix + "vocab_size", embedding_shape[0])},
      {"hidden_size", width},
      {"intermediate_size", metadata.size(prefix + "feed_forward_length")},
      {"num_hidden_layers", metadata.size(prefix + "block_count")},
      {"num_attention_heads", heads},
      {"num_key_value_heads", metadata.size_or(prefix + "attention.head_count_kv", heads)},
      {"head_dim", head_size},
      {"max_position_embeddings", metadata.size(prefix + "context_length")},
      {"rms_norm_eps", metadata.get<double>(prefix + "attention.layer_norm_rms_epsilon")},
      {"rope_parameters", rope_json(metadata, prefix, checkpoint)},
      {"tie_word_embeddings", !holds("lm_head.weight")}};
  if (holds("model.layers.0.self_attn.o_proj.bias")) config["attention_bias"] = true;
  if (holds("model.layers.0.mlp.up_proj.bias")) config["mlp_bias"] = true;
  if (metadata.get("llama.attention.sliding_window", 0) != 0) {
    config["model_type"] = "mistral";
    config["sliding_window"] = metadata.size("llama.attention.sliding_window");
  }
  metadata.require(prefix + "attention.value_length", head_size);
  metadata.require(prefix + "rope.dimension_count", head_size);
  metadata.require(prefix + "attention.causal", true);
  for (const char* key : {"expert_count", "expert_used_count"}) metadata.require(prefix + key, 0);
  // Keys under "prism." describe a rotation of the weights that the model would have to undo.
  for (const std::string& refused : {prefix, std::string("prism.")})
    refuse_unread_under(metadata, refused);
  return config;
}

GreedyRules gguf_rules(const Config& metadata) {
  GreedyRules rules{
      .repetition_penalty = read_repetition_penalty(metadata, "general.sampling.penalty_repeat"),
      .penalty_span = metadata.get("general.sampling.penalty_last_n", -1),
      .suppressed = metadata.get("tokenizer.ggml.suppress_tokens", Tokens())};
  for (const char* end : {"eos", "eot", "eom"}) {
    const std::string key = std::string("tokenizer.ggml.") + end + "_token_id";
    if (metadata.has(key)) rules.stops.push_back(metadata.get<std::int64_t>(key));
  }
  return rules;
}

}  // namespace

ModelFiles open_gguf(const std::filesystem::path& path) {
  const bigtorch::Checkpoint checkpoint(path);
  const auto* architecture = checkpoint.gguf().find<std::string>("general.architecture");
  if (architecture != nullptr && *architecture == cli::kTransformersArchitecture)
    return open_transformers(path, ConfigFiles(checkpoint.path(), checkpoint.gguf()));
  nlohmann::json values = nlohmann::json::object();
  for (const auto& entry : checkpoint.gguf().values())
    std::visit([&](const auto& value) { values[entry.first] = value; }, entry.second);
  const Config metadata(std::move(values), checkpoint.path());
  if (checkpoint.gguf().empty())
    metadata.refuse("it is not a GGUF file. For other formats, name the folder with config.json");
  metadata.require("general.type", "model");
  // A file mixes dtypes, so the weights keep theirs and the arithmetic is in fp32.
  const bigtorch::LoadOptions options{.compute_dtype = torch::kFloat,
                                      .rules = {bigtorch::rules::ignore("rope_freqs.weight")}};
  return {path, metadata.within(config_json(metadata, checkpoint)), gguf_rules(metadata),
          [metadata] { return gguf_tokenizer(metadata); }, options};
}

}  // namespace generate
