#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string_view>

#include "bigtorch/checkpoint/checkpoint.h"

namespace fuzz {

/// Any exception but bigtorch::Error escapes, and counts as a crash.
void one_input(std::string_view bytes);

/// A folder of this process's own.
inline const std::filesystem::path& folder() {
  static const struct Folder {
    std::filesystem::path path =
        std::filesystem::temp_directory_path() / ("bigtorch-fuzz-" + std::to_string(getpid()));
    Folder() { std::filesystem::create_directories(path); }
    ~Folder() { std::filesystem::remove_all(path); }
  } folder;
  return folder.path;
}

inline std::filesystem::path write(const std::string& name, std::string_view bytes) {
  std::filesystem::path path = folder() / name;
  std::ofstream(path, std::ios::binary) << bytes;
  // Opening a file that was written this instant waits for the clock to tick.
  std::filesystem::last_write_time(path, last_write_time(path) - std::chrono::seconds(1));
  return path;
}

/// Opens the checkpoint, checks that it stayed in its folder, and reads its small tensors.
inline void open_and_read(const std::filesystem::path& path) {
  const bigtorch::Checkpoint checkpoint(path, {.offload_folder = folder()});
  for (const auto& shard : checkpoint.shards()) {
    if (!canonical(shard.path).string().starts_with(canonical(folder()).string())) std::abort();
  }
  int left = 8;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    if (tensor.nbytes() <= 4096 && left-- > 0 && tensor.read().sizes() != tensor.sizes())
      std::abort();
  }
}

}  // namespace fuzz

// NOLINTNEXTLINE(misc-definitions-in-headers): each target is one file.
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  try {
    fuzz::one_input({data, size});
  } catch (const bigtorch::Error&) {
    return 0;
  }
  return 0;
}
