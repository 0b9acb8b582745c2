#pragma once

#include <bigtorch/checkpoint/checkpoint.h>
#include <bigtorch/offload/load_options.h>

#include <filesystem>
#include <functional>

#include "config_files.h"
#include "greedy.h"
#include "tokenizer.h"

namespace generate {

/// What a Hugging Face folder or a GGUF file says about its model.
struct ModelFiles {
  /// What to load the weights from.
  std::filesystem::path path;
  /// In the form of a config.json.
  Config config;
  GreedyRules rules;
  /// Reads the tokenizer, which a model that is given token ids need not have.
  std::function<Tokenizer()> tokenizer;
  /// The dtypes and the key rules that the files call for.
  bigtorch::LoadOptions options;
};

/// A folder, a model id in the local Hugging Face cache, or a GGUF file. Throws for a setting that
/// would change the tokens and is not implemented. Of the options it uses `variant`, `revision` and
/// `subfolder`.
ModelFiles open_model(const std::filesystem::path& name,
                      const bigtorch::CheckpointOptions& options = {});

/// Whether a CPU multiplies the model's weights faster in fp32 than in their own dtype, as it does
/// unless it has instructions for that dtype. If the config names no dtype, the checkpoint decides.
bool is_faster_in_fp32(const ModelFiles& files, bool cpu_has_bf16);

/// A model that config.json describes, whose weights are at `path`.
ModelFiles open_transformers(const std::filesystem::path& path, const ConfigFiles& files);

ModelFiles open_gguf(const std::filesystem::path& path);

/// tokenizer.json, with what tokenizer_config.json and its older companions add to it.
Tokenizer read_folder_tokenizer(const ConfigFiles& files, const Config& model_config);

}  // namespace generate
