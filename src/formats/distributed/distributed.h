#pragma once

// What torch.distributed.checkpoint writes. Each rank saves its own chunks of every tensor.

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "formats/formats.h"

namespace bigtorch::detail {

/// Whether a file of this name shows that its folder is a distributed checkpoint.
[[nodiscard]] bool is_distributed_file_name(const std::string& name);

/// Opens the folder, with each tensor joined from its chunks. An optimizer's state is left out
/// unless `options.key` asks for it.
[[nodiscard]] OpenedCheckpoint open_distributed(const std::filesystem::path& folder,
                                                const CheckpointOptions& options);

/// As read_weights_file, but throws CheckpointError for one rank's file, whose tensors may be only
/// chunks. `is_indexed` says whether an index led to it.
[[nodiscard]] FileContents read_whole_tensors(const FilePtr& file, const CheckpointOptions& options,
                                              bool is_indexed);

// The rest is for the safetensors files of HuggingFaceStorageWriter.

/// Whether this is like "shard-00002-model-00001-of-00003.safetensors".
[[nodiscard]] bool is_rank_safetensors_name(const std::string& name);

[[nodiscard]] OpenedCheckpoint open_rank_safetensors(const std::filesystem::path& folder,
                                                     const std::vector<std::string>& names);

/// Where each tensor of a safetensors file starts in the whole tensor, if the file says.
[[nodiscard]] std::map<std::string, Shape> saved_offsets(const FileContents& contents,
                                                         const std::string& origin);

/// For the checkpoint that an index lists. Throws CheckpointError if its ranks wrote over each
/// other's files, as they do when a sharded model is saved without save_distributed.
void refuse_overwritten_chunks(const OpenedCheckpoint& indexed);

}  // namespace bigtorch::detail
