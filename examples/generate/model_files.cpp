// Reads a Hugging Face folder as transformers does.

#include "model_files.h"

#include <bigtorch/dtype.h>

namespace generate {

ModelFiles open_transformers(const std::filesystem::path& path, const ConfigFiles& files) {
  const Config config = files.read("config.json");
  const auto generation = files.find("generation_config.json");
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
  return {path, config, rules, [=] { return read_folder_tokenizer(files, config); }, options};
}

ModelFiles open_model(const std::filesystem::path& name,
                      const bigtorch::CheckpointOptions& options) {
  namespace fs = std::filesystem;
  const fs::path path = bigtorch::resolve_model_path(name, options);
  // transformers would apply the adapter, so the weights beside it are not the whole model.
  if (const auto adapter = Config::read_if_there(path / "adapter_config.json")) {
    adapter->refuse(
        "the folder holds a PEFT adapter. Name a folder that has the base model alone, and "
        "give this one as --adapter");
  }
  const auto is_gguf = [](const auto& entry) { return entry.path().extension() == ".gguf"; };
  const bool is_gguf_model =
      !fs::is_directory(path) ||
      (!fs::exists(path / "config.json") && std::any_of(fs::directory_iterator(path), {}, is_gguf));
  ModelFiles files = is_gguf_model ? open_gguf(path) : open_transformers(path, ConfigFiles(path));
  files.options.variant = options.variant;
  return files;
}

bool is_faster_in_fp32(const ModelFiles& files, bool cpu_has_bf16) {
  const auto is_slow = [&](at::ScalarType dtype) {
    return c10::isReducedFloatingType(dtype) && !(dtype == at::kBFloat16 && cpu_has_bf16);
  };
  if (files.options.dtype) return is_slow(*files.options.dtype);
  if (!cpu_has_bf16 || files.options.compute_dtype == at::kFloat) return true;
  const bigtorch::Checkpoint checkpoint(files.path,
                                        {.allow_partial = true, .variant = files.options.variant});
  return std::ranges::any_of(checkpoint.tensors(),
                             [&](const auto& item) { return is_slow(item.second.scalar_type()); });
}

}  // namespace generate
