#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "bigtorch/checkpoint/gguf_metadata.h"
#include "bigtorch/checkpoint/lazy_tensor.h"
#include "bigtorch/checkpoint/location.h"
#include "bigtorch/detail/core/api.h"

namespace bigtorch {

/// Options for opening a Checkpoint.
struct CheckpointOptions {
  /// Which entry of a nested torch.save file holds the weights, such as "ema" or "a.b"; "" takes
  /// everything, under dotted names. Default: the one state dict beside the training's state, and
  /// otherwise everything.
  std::optional<std::string> key{};
  /// The folder for the temporary file into which compressed tensors are unpacked. By default a
  /// file uses the system's temporary folder, and a ByteSource's tensors are unpacked anew for each
  /// read.
  std::filesystem::path offload_folder{};
  /// Lists a GGUF file's tensors with the names and the order of rows that it stores, even for the
  /// architectures that would get those of transformers.
  bool keep_gguf_names = false;
  /// Whether one shard may be opened without the others.
  bool allow_partial = false;
  /// Lists the codes and scales of a quantised weight as the file's own tensors, in place of its
  /// values. A GGUF file has no such tensors.
  bool keep_codes = false;
  /// Which of a folder's sets of weights to take: "fp16" means model.fp16.safetensors or its index.
  std::string variant{};
  /// For a model in the Hugging Face cache: a branch, a tag or a commit. Default: "main".
  std::string revision{};
  /// The folder within the model's that has the weights, such as "unet".
  std::string subfolder{};
};

/// The tensors of a checkpoint, listed from its headers alone and read on demand.
///
/// `location` is a file, an index, a folder, a model id in the local Hugging Face cache, or one or
/// more ByteSources. The files may be safetensors, any format of Python's torch.save, a
/// torch::save or TorchScript archive, a .pt2 archive, GGUF, accelerate's offload folder, or a
/// folder that torch.distributed.checkpoint wrote. Every header is validated here; defects throw
/// CheckpointError. Nothing in a file is ever run.
class Checkpoint {
 public:
  /// One file of the checkpoint.
  struct Shard {
    /// The file's path, or the name of its ByteSource.
    std::filesystem::path path;
    /// The file's format, such as "safetensors", "torch zip" or "gguf".
    std::string format;
    /// The file's size.
    std::int64_t bytes = 0;
  };

  /// Reads and checks the headers.
  BIGTORCH_API explicit Checkpoint(const CheckpointLocation& location,
                                   const CheckpointOptions& options = {});

  /// Every tensor, by name.
  [[nodiscard]] const LazyTensors& tensors() const { return tensors_; }
  /// The files that hold the tensors.
  [[nodiscard]] const std::vector<Shard>& shards() const { return shards_; }
  /// The free-form text of safetensors headers.
  [[nodiscard]] const std::map<std::string, std::string>& metadata() const { return metadata_; }
  /// The keys and values of a GGUF file. Empty for any other format.
  [[nodiscard]] const GgufMetadata& gguf() const { return gguf_; }
  /// The file, index or distributed checkpoint's folder that was opened, or the first source's
  /// name.
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// The nested entry that the tensors come from, or "" if they come from the whole file.
  [[nodiscard]] const std::string& key() const { return key_; }
  /// What belongs to the checkpoint but is not among tensors(), such as the entry "optimizer".
  [[nodiscard]] const std::vector<std::string>& left_out() const { return left_out_; }

  /// Returns the tensor of that name. Throws CheckpointError if there is none.
  [[nodiscard]] const LazyTensor& at(const std::string& name) const {
    const LazyTensor* tensor = tensors_.find(name);
    if (tensor == nullptr)
      detail::fail<CheckpointError>(path_.string(), " has no tensor '", name, "'");
    return *tensor;
  }

 private:
  std::filesystem::path path_;
  LazyTensors tensors_;
  std::vector<Shard> shards_;
  std::map<std::string, std::string> metadata_;
  GgufMetadata gguf_;
  std::string key_;
  std::vector<std::string> left_out_;
};

/// Returns `path` itself if it exists, or else the folder of that model id in the local Hugging
/// Face cache. Of the options it uses `revision` and `subfolder`. It never uses the network.
[[nodiscard]] BIGTORCH_API std::filesystem::path resolve_model_path(
    const std::filesystem::path& path, const CheckpointOptions& options = {});

}  // namespace bigtorch
