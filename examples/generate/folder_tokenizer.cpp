// What a folder's other files add to its tokenizer.json, as transformers 5 applies them.

#include <algorithm>
#include <array>
#include <charconv>

#include "model_files.h"

namespace generate {
namespace {

/// In the order in which transformers gives them ids, if they have none.
constexpr std::array kNamedTokens{"bos_token", "eos_token", "unk_token", "sep_token",
                                  "pad_token", "cls_token", "mask_token"};

/// A class that brings settings of its own, beyond what tokenizer.json says.
enum class TokenizerClass { kPlain, kGpt2, kQwen2 };

TokenizerClass tokenizer_class(const Config& settings, const Config& model_config) {
  const auto type = model_config.get<std::string>("model_type");
  auto name = settings.get("tokenizer_class", model_config.get<std::string>("tokenizer_class", ""));
  if (name.ends_with("Fast")) name.resize(name.size() - 4);
  // For these two types transformers does not trust the class that is named.
  if (type == "qwen2") return TokenizerClass::kQwen2;
  if (type == "mistral") return TokenizerClass::kPlain;
  if (name == "GPT2Tokenizer" || (name.empty() && type == "gpt2")) return TokenizerClass::kGpt2;
  if (name == "Qwen2Tokenizer" || (name.empty() && type == "qwen3")) return TokenizerClass::kQwen2;
  for (const char* plain : {"", "PreTrainedTokenizer", "TokenizersBackend", "LlamaTokenizer"})
    if (name == plain) return TokenizerClass::kPlain;
  settings.refuse("the tokenizer_class " + Config::quote(name) + " is not implemented");
}

/// Adds the entries of added_tokens_decoder, or else of added_tokens.json, in the order of their
/// ids.
void add_numbered_tokens(const ConfigFiles& files, const Config& settings, Tokenizer& tokenizer) {
  std::multimap<std::int64_t, Config> entries;
  if (settings.has("added_tokens_decoder")) {
    for (auto [key, entry] : settings.get<nlohmann::json::object_t>("added_tokens_decoder")) {
      std::int64_t id = 0;
      const char* end = key.data() + key.size();
      if (std::from_chars(key.data(), end, id).ptr != end || !entry.is_object())
        settings.refuse("added_tokens_decoder has the malformed entry " + Config::quote(key));
      entry["id"] = id;
      entries.emplace(id, settings.within(entry));
    }
  } else if (const auto file = files.find("added_tokens.json")) {
    for (const std::string& text : file->unread()) {
      const auto id = file->get<std::int64_t>(text);
      if (!tokenizer.is_added(text))
        entries.emplace(id, file->within({{"content", text}, {"id", id}}));
    }
  }
  for (const auto& [id, entry] : entries) tokenizer.add_token(entry);
}

/// A special token is given as its text, or as an entry like those of "added_tokens".
Config special_entry(const Config& value) {
  nlohmann::json entry =
      value.json().is_object() ? value.json() : nlohmann::json{{"content", value.json()}};
  entry["special"] = true;
  return value.within(entry);
}

/// tokenizer_config.json over the class's defaults, and under special_tokens_map.json where
/// transformers still reads that.
Config special_token_settings(const ConfigFiles& files, const Config& settings,
                              TokenizerClass type) {
  nlohmann::json merged = nlohmann::json::object();
  if (type != TokenizerClass::kPlain) {
    const char* third = type == TokenizerClass::kGpt2 ? "bos_token" : "pad_token";
    for (const char* key : {"eos_token", "unk_token", third}) merged[key] = "<|endoftext|>";
  }
  merged.update(settings.json());
  if (!settings.has("added_tokens_decoder")) {
    if (const auto map = files.find("special_tokens_map.json")) merged.update(map->json());
  }
  return settings.within(merged);
}

void add_special_tokens(const Config& settings, Tokenizer& tokenizer) {
  const auto add = [&](const Config& value, bool may_be_new) {
    const Config entry = special_entry(value);
    const auto text = entry.get<std::string>("content");
    if (text.empty() || tokenizer.is_added(text)) return;
    if (!may_be_new && !tokenizer.find(text))
      entry.refuse("the special token " + Config::quote(text) + " has no id in tokenizer.json");
    tokenizer.add_token(entry);
  };
  for (const char* key : kNamedTokens)
    if (settings.has(key)) add(settings.child(key), true);
  // A model may name more, as in "image_token". New ones would get ids in the order of the file's
  // keys, which JSON does not keep.
  for (const std::string& key : settings.unread()) {
    const bool is_text = settings.raw(key).is_string() || settings.child(key).has("content");
    if (key.ends_with("_token") && is_text) add(settings.child(key), false);
  }
  const bool has_extra = !settings.child("extra_special_tokens").json().empty();
  const char* list = has_extra ? "extra_special_tokens" : "additional_special_tokens";
  for (const Config& value : settings.children(list)) add(value, settings.raw(list).is_array());
}

void report_other_settings(const Config& settings, const Tokenizer& tokenizer) {
  for (const char* key : {"split_special_tokens", "fix_mistral_regex"})
    settings.require(key, false);
  for (const char* key : {"auto_map", "fast_tokenizer_files"}) settings.require(key, nullptr);
  // Only tokenizer.json's template puts tokens around the prompt.
  for (const char* key : {"add_bos_token", "add_eos_token"})
    if (settings.get(key, false) && tokenizer.encode("").empty()) settings.note_ignored(key);
  settings.ignore(
      "extra_special_tokens additional_special_tokens model_specific_special_tokens "
      "model_max_length max_len max_length stride truncation_side truncation_strategy "
      "padding_side pad_to_multiple_of pad_token_type_id model_input_names trim_offsets errors "
      "clean_up_tokenization_spaces spaces_between_special_tokens chat_template response_template "
      "use_default_system_prompt legacy sp_model_kwargs processor_class vocab_size backend "
      "is_local local_files_only name_or_path tokenizer_file special_tokens_map_file");
  for (const std::string& key : settings.unread())
    if (!key.ends_with("_token")) settings.note_ignored(key);
}

}  // namespace

Tokenizer read_folder_tokenizer(const ConfigFiles& files, const Config& model_config) {
  const char* name = "tokenizer_config.json";
  const Config settings =
      files.find(name).value_or(Config(nlohmann::json::object(), files.origin(name)));
  const TokenizerClass type = tokenizer_class(settings, model_config);
  std::optional<bool> add_prefix_space;
  if (type != TokenizerClass::kPlain && settings.has("add_prefix_space"))
    add_prefix_space = settings.get<bool>("add_prefix_space");
  // The plain class does not use it. Setting it is worth a note, and clearing it is not.
  if (settings.json().value("add_prefix_space", nlohmann::json()) == false)
    settings.ignore("add_prefix_space");

  Tokenizer tokenizer(files.read("tokenizer.json"), add_prefix_space);
  add_numbered_tokens(files, settings, tokenizer);
  add_special_tokens(special_token_settings(files, settings, type), tokenizer);
  report_other_settings(settings, tokenizer);
  return tokenizer;
}

}  // namespace generate
