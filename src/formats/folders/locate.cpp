// From a folder to the one file or index that is meant.

#include "formats/folders/locate.h"

#include <algorithm>
#include <optional>

#include "bigtorch/util/text_file.h"
#include "formats/distributed/distributed.h"
#include "formats/folders/folder.h"
#include "formats/folders/index.h"
#include "formats/folders/partial.h"
#include "formats/gguf/gguf.h"
#include "formats/json/json.h"

namespace bigtorch::detail {
namespace {

/// transformers lets config.json name the weights, whatever else the folder holds.
std::optional<std::filesystem::path> weights_named_by_config(const std::filesystem::path& folder) {
  constexpr const char* kKey = "transformers_weights";
  const std::filesystem::path config = folder / "config.json";
  if (std::error_code ignored; !std::filesystem::is_regular_file(config, ignored)) return {};
  const std::string json = read_text_file(config);
  if (json.find(kKey) == std::string::npos) return {};
  const nlohmann::json named = parse_python_json(json, config).value(kKey, nlohmann::json());
  if (named.is_null()) return {};
  if (!named.is_string()) fail<CheckpointError>(kKey, " in ", config.string(), " names no file");
  const std::filesystem::path file =
      folder / confined(named.get<std::string>(), text(kKey, " in ", config.string()));
  if (!is_there(file) || is_folder(file))
    fail<CheckpointError>(file.string(), " is missing, though ", kKey, " in config.json names it");
  return file;
}

/// The variant of the file that config.json names. Other files may hold another model's weights.
std::filesystem::path variant_of(const std::filesystem::path& named, const std::string& variant) {
  const std::string tag = "." + confined(variant, "the option 'variant'");
  if (named.stem().native().ends_with(tag)) return named;
  std::filesystem::path file = named;
  file.replace_extension(tag + named.extension().string());
  if (!is_there(file)) {
    fail<CheckpointError>(file.string(), " is missing. It would be the variant '", variant, "' of ",
                          named.filename().string(),
                          ", which transformers_weights in config.json names");
  }
  return file;
}

/// The first that is there of the names that transformers and diffusers give their weights.
std::optional<std::filesystem::path> standard_weights(const std::filesystem::path& folder,
                                                      const std::string& variant) {
  const std::string tag = variant.empty() ? "" : "." + confined(variant, "the option 'variant'");
  for (const char* extension : {".safetensors", ".bin"}) {
    for (const char* stem : {"model", "pytorch_model", "diffusion_pytorch_model"}) {
      // The last is what older releases of diffusers wrote.
      for (const std::string& name :
           {text(stem, tag, extension), text(stem, extension, ".index", tag, ".json"),
            text(stem, extension, tag, ".index.json")}) {
        if (is_there(folder / name)) return folder / name;
      }
    }
  }
  return {};
}

/// The files in a folder that may be a model's weights.
struct FolderListing {
  std::vector<std::string> indexes{};
  std::vector<std::string> weights{};
  bool is_distributed = false;

  explicit FolderListing(const std::filesystem::path& folder) {
    const bool has_adapter = is_there(folder / "adapter_config.json");
    for (const std::string& name : names_in(folder)) {
      is_distributed = is_distributed || is_distributed_file_name(name);
      if (name.starts_with('.') || (has_adapter && name.starts_with("adapter_model."))) continue;
      if (name == "index.json" || is_shard_index_name(name)) indexes.push_back(name);
      if (has_weights_extension(name) && !is_training_state(name) && !is_later_gguf_part(name))
        weights.push_back(name);
    }
  }

  /// An index stands for the files that it lists.
  [[nodiscard]] const std::vector<std::string>& choices() const {
    return indexes.empty() ? weights : indexes;
  }

  static bool is_training_state(const std::string& name) {
    const std::string stem = std::filesystem::path(name).stem();
    return stem == "training_args" || stem == "optimizer" || stem == "scheduler" ||
           stem == "scaler" || stem.starts_with("rng_state");
  }
};

/// A sentence that lists the subfolders with weights, or "" if there are none.
std::string advise_on_subfolders(const std::filesystem::path& folder) {
  constexpr std::size_t kMostSearched = 256;
  std::vector<std::string> names = names_in(folder);
  std::erase_if(names, [&](const std::string& name) { return !is_folder(folder / name); });
  names.resize(std::min(names.size(), kMostSearched));
  std::erase_if(names, [&](const std::string& name) {
    try {
      const FolderListing listing(folder / name);
      return listing.choices().empty() && !listing.is_distributed;
    } catch (const CheckpointError&) {
      return true;
    }
  });
  return names.empty() ? "" : " Give the option 'subfolder' one of: " + join(names);
}

[[noreturn]] void fail_for_no_weights(const std::filesystem::path& folder) {
  if (is_there(folder / "adapter_config.json")) {
    fail<CheckpointError>(folder.string(),
                          " holds a PEFT adapter alone, and not a model's weights. Load the base "
                          "model that adapter_config.json names, and then the adapter.");
  }
  if (is_there(folder / "data.pkl")) {
    fail<CheckpointError>(folder.string(),
                          " is a file of torch.save that has been unzipped. Name the original "
                          "file, or zip this folder again.");
  }
  fail<CheckpointError>(folder.string(), " holds no weights file and no index.",
                        advise_on_subfolders(folder));
}

std::filesystem::path only_weights(const std::filesystem::path& folder) {
  const FolderListing listing(folder);
  if (listing.is_distributed && listing.indexes.empty()) return folder;
  if (is_there(folder / "model_index.json")) {
    fail<CheckpointError>(
        folder.string(), " is the root of a diffusers pipeline, which holds several models.",
        listing.choices().empty() ? ""
                                  : " Its own files open by name: " + join(listing.choices()) + ".",
        advise_on_subfolders(folder));
  }
  if (listing.choices().size() == 1) return folder / listing.choices()[0];
  if (listing.choices().empty()) fail_for_no_weights(folder);
  std::vector<std::string> whole = listing.choices();
  // The parts of a GGUF file need no index.
  const std::size_t shards = std::erase_if(whole, [](const std::string& name) {
    return is_numbered_shard(name) && !name.ends_with(".gguf");
  });
  fail<CheckpointError>(folder.string(),
                        shards > 0 ? " has shards, but their index is missing. Download the file "
                                     "whose name ends in .index.json."
                                   : " has no file of a standard name.",
                        whole.empty() ? "" : " Name one of: " + join(whole));
}

}  // namespace

bool has_weights_extension(const std::filesystem::path& name) {
  const auto extensions = {".safetensors", ".bin",     ".pt",     ".pth",      ".ckpt",
                           ".gguf",        ".pth.tar", ".pt.tar", ".ckpt.tar", ".nemo"};
  return std::any_of(extensions.begin(), extensions.end(),
                     [&](const char* extension) { return name.native().ends_with(extension); });
}

std::filesystem::path choose_in_folder(const std::filesystem::path& folder,
                                       const std::string& variant) {
  std::optional<std::filesystem::path> file = weights_named_by_config(folder);
  if (file && !variant.empty()) file = variant_of(*file, variant);
  if (!file) file = standard_weights(folder, variant);
  if (!file && !variant.empty() && !is_there(folder / "model_index.json")) {
    const FolderListing listing(folder);
    if (listing.choices().empty()) fail_for_no_weights(folder);
    fail<CheckpointError>(folder.string(), " has no weights of the variant '", variant,
                          "'. It has: ", join(listing.choices()));
  }
  if (!file) file = only_weights(folder);
  if (is_folder(*file) || file->extension() == ".json") return *file;
  // A file of the standard name may be only one of the shards in the folder's index.
  const std::string index = index_that_lists(*file);
  return index.empty() ? *file : file->replace_filename(index);
}

}  // namespace bigtorch::detail
