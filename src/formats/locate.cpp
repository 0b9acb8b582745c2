// From what a user names to the one file or index that is meant.

#include <algorithm>
#include <cstdlib>

#include "bigtorch/plan/budget.h"
#include "bigtorch/util/text_file.h"
#include "formats/gguf.h"
#include "formats/partial.h"

namespace bigtorch {
namespace detail {
namespace {

/// A dangling link counts, so that the error names it.
bool is_there(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

/// As huggingface_hub documents its environment variables.
std::filesystem::path hub_cache() {
  for (const auto& [variable, rest] : {std::pair{"HF_HUB_CACHE", ""},
                                       {"HF_HOME", "hub"},
                                       {"XDG_CACHE_HOME", "huggingface/hub"},
                                       {"HOME", ".cache/huggingface/hub"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return std::filesystem::path(value) / rest;
  }
  return {};
}

/// The files of the main branch, if this is a model's folder in the Hugging Face cache.
std::optional<std::filesystem::path> main_snapshot(const std::filesystem::path& repository) {
  if (!is_there(repository / "refs/main")) return std::nullopt;
  const std::string revision(trim(read_text_file(repository / "refs/main")));
  const bool is_hash =
      !revision.empty() && revision.find_first_not_of("0123456789abcdef") == std::string::npos;
  const std::filesystem::path folder = repository / "snapshots" / revision;
  return is_hash && is_there(folder) ? std::optional(folder) : std::nullopt;
}

bool is_weights_name(const std::filesystem::path& name) {
  const std::string stem = name.stem();
  const bool training_state = stem == "training_args" || stem == "optimizer" ||
                              stem == "scheduler" || stem == "scaler" ||
                              stem.starts_with("rng_state");
  const auto extensions = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf"};
  return !training_state && !is_later_gguf_part(name) &&
         std::find(extensions.begin(), extensions.end(), name.extension()) != extensions.end();
}

}  // namespace

std::filesystem::path choose_in_folder(const std::filesystem::path& folder) {
  for (const char* extension : {".safetensors", ".bin"}) {
    for (const std::string stem : {"model", "pytorch_model", "diffusion_pytorch_model"}) {
      for (const char* index : {"", ".index.json"}) {
        if (auto path = folder / (stem + extension + index); is_there(path)) return path;
      }
    }
  }
  std::vector<std::string> indexes;
  std::vector<std::string> weights;
  bool is_distributed = false;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    if (name.starts_with('.')) continue;
    if (name == "index.json" || is_shard_index_name(name)) indexes.push_back(name);
    if (is_weights_name(name)) weights.push_back(name);
    if (name.ends_with(".distcp") || name.starts_with("shard-00001-model-")) is_distributed = true;
  }
  if (error) fail<CheckpointError>("cannot list ", folder.string(), ": ", error.message());
  if (is_distributed && indexes.empty()) fail_for_distributed(folder);
  auto& candidates = indexes.empty() ? weights : indexes;
  if (candidates.size() == 1) return folder / candidates[0];
  if (candidates.empty())
    fail<CheckpointError>(folder.string(), " holds no weights file and no index");
  std::sort(candidates.begin(), candidates.end());
  fail<CheckpointError>(folder.string(),
                        " has no file of a standard name. Name one of: ", join(candidates));
}

}  // namespace detail

std::filesystem::path resolve_model_path(const std::filesystem::path& path,
                                         const CheckpointOptions& /*options*/) {
  if (detail::is_there(path)) return detail::main_snapshot(path).value_or(path);
  const auto parts = std::distance(path.begin(), path.end());
  if (path.empty() || path.is_absolute() || parts > 2 || path.string().starts_with('.')) {
    detail::fail<CheckpointError>(path.string(), " does not exist");
  }
  std::string name = "models";
  for (const auto& part : path) name += "--" + part.string();
  if (auto folder = detail::main_snapshot(detail::hub_cache() / name)) return *folder;
  detail::fail<CheckpointError>(
      path.string(), " does not exist, and is not in the Hugging Face cache at ",
      detail::hub_cache().string(), ". If it is a model id, run: hf download ", path.string());
}

}  // namespace bigtorch
