#pragma once

// The files that go with a model's weights, such as its config and its tokenizer, and how a GGUF
// file holds them.

#include <bigtorch/checkpoint/gguf_metadata.h>

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <string_view>

namespace cli {

/// The bytes of each file.
using FilesByName = std::map<std::string, std::string>;

/// A GGUF file of this architecture has the tensors of a transformers model under their own names.
/// Each of its JSON files is the text under the key "transformers." and the file's name.
inline constexpr const char* kTransformersArchitecture = "transformers";
inline constexpr std::string_view kTransformersKeys = "transformers.";

inline bool is_model_file_name(const std::string& name) {
  constexpr auto kNames = std::to_array<std::string_view>({"config.json",
                                                           "generation_config.json",
                                                           "quantize_config.json",
                                                           "quant_config.json",
                                                           "preprocessor_config.json",
                                                           "video_preprocessor_config.json",
                                                           "processor_config.json",
                                                           "tokenizer.json",
                                                           "tokenizer_config.json",
                                                           "special_tokens_map.json",
                                                           "added_tokens.json",
                                                           "vocab.json",
                                                           "vocab.txt",
                                                           "merges.txt",
                                                           "normalizer.json",
                                                           "tekken.json",
                                                           "tokenizer.model",
                                                           "spiece.model",
                                                           "spm.model",
                                                           "sentencepiece.bpe.model",
                                                           "source.spm",
                                                           "target.spm",
                                                           "chat_template.jinja",
                                                           "chat_template.json"});
  return std::count(kNames.begin(), kNames.end(), name) > 0;
}

inline FilesByName files_in_gguf(const bigtorch::GgufMetadata& metadata) {
  FilesByName files;
  for (const auto& [key, value] : metadata.values()) {
    if (!key.starts_with(kTransformersKeys)) continue;
    const std::string name = key.substr(kTransformersKeys.size());
    if (is_model_file_name(name)) files[name] = metadata.at<std::string>(key);
  }
  return files;
}

/// Takes the JSON files out of `files`, and returns them as the metadata of a GGUF file.
inline bigtorch::GgufMetadata move_into_gguf(FilesByName& files) {
  if (!files.contains("config.json")) return {};
  std::map<std::string, bigtorch::GgufValue> values{
      {"general.architecture", std::string(kTransformersArchitecture)}};
  std::erase_if(files, [&](const auto& file) {
    const bool is_text = file.first.ends_with(".json") || file.first.ends_with(".jinja");
    if (is_text) values[std::string(kTransformersKeys) + file.first] = file.second;
    return is_text;
  });
  return {"", std::move(values)};
}

}  // namespace cli
