#pragma once

// The writers of each file format.

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "bigtorch/checkpoint/save.h"
#include "bigtorch/detail/weight/write.h"

namespace bigtorch::detail {

using Metadata = std::map<std::string, std::string>;

[[nodiscard]] std::string safetensors_header(const std::vector<Outgoing>& tensors,
                                             const Metadata& metadata);
[[nodiscard]] std::string shard_index(const std::map<std::string, std::string>& weight_map,
                                      std::int64_t total_size);
[[nodiscard]] std::string offload_index(const std::vector<Outgoing>& tensors);

void write_safetensors(OutputFile file, std::vector<Outgoing> tensors, const Metadata& metadata,
                       TensorWriter& writer);

/// These two replace the folder's checkpoint in such a way that a crash leaves no mix of weights.
void save_sharded(std::vector<Outgoing> tensors, const std::filesystem::path& folder,
                  const SaveOptions& options);
void save_offload_folder(const std::vector<Outgoing>& tensors, const std::filesystem::path& folder);

}  // namespace bigtorch::detail
