// Reads a Hugging Face folder as transformers does.

#include <bigtorch/checkpoint/checkpoint.h>
#include <bigtorch/dtype.h>

#include "model_files.h"

namespace generate {
namespace {

ModelFiles open_folder(const std::filesystem::path& folder) {
  const Config config = Config::read(folder / "config.json");
  const auto generation = Config::read_if_there(folder / "generation_config.json");
  const GreedyRules rules = read_greedy_rules(generation.value_or(config));
  // That file is about nothing but the choice of tokens, so an unknown key may well change it.
  if (generation) generation->refuse_unread();

  // Older files hold these masks and tables, which the models compute.
  bigtorch::LoadOptions options{.use_checkpoint_dtype = true,
                                .rules = {bigtorch::rules::ignore("*.attn.bias"),
                                          bigtorch::rules::ignore("*.attn.masked_bias"),
                                          bigtorch::rules::ignore("*.rotary_emb.inv_freq")}};
  const auto dtype = config.get("dtype", config.get<std::string>("torch_dtype", ""));
  if (!dtype.empty()) options.dtype = bigtorch::parse_dtype(dtype);
  const std::filesystem::path named = config.get<std::string>("transformers_weights", "");
  if (named.is_absolute() || std::count(named.begin(), named.end(), "..") > 0)
    config.refuse("transformers_weights must name a file in the folder");
  return {folder / named, config, rules, [=] { return read_folder_tokenizer(folder, config); },
          options};
}

}  // namespace

ModelFiles open_model(const std::filesystem::path& name) {
  namespace fs = std::filesystem;
  const fs::path path = bigtorch::resolve_model_path(name);
  if (!fs::is_directory(path)) return open_gguf(path);
  // transformers would apply the adapter, so the weights beside it are not the whole model.
  if (const auto adapter = Config::read_if_there(path / "adapter_config.json")) {
    adapter->refuse(
        "the folder holds a PEFT adapter, and adapters are not implemented. Merge it into its base "
        "model with peft's merge_and_unload, and run the result");
  }
  const auto is_gguf = [](const auto& entry) { return entry.path().extension() == ".gguf"; };
  const bool has_gguf = std::any_of(fs::directory_iterator(path), {}, is_gguf);
  return has_gguf && !fs::exists(path / "config.json") ? open_gguf(path) : open_folder(path);
}

}  // namespace generate
