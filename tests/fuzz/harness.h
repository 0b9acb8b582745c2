#pragma once

#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <string_view>

#include "bigtorch/checkpoint/checkpoint.h"

namespace fuzz {

/// Any exception but bigtorch::Error escapes, and counts as a crash.
void one_input(std::string_view bytes);

/// A safetensors file.
inline constexpr std::string_view kOneTensor(
    "\x35\0\0\0\0\0\0\0"
    R"({"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}x)",
    62);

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

/// Writes several files, whose bytes follow each other with "NEXT FILE" between them.
inline void write_each(std::initializer_list<const char*> names, std::string_view bytes) {
  constexpr std::string_view kSeparator = "NEXT FILE";
  for (const char* name : names) {
    const std::string_view file = bytes.substr(0, bytes.find(kSeparator));
    write(name, file);
    bytes.remove_prefix(std::min(file.size() + kSeparator.size(), bytes.size()));
  }
}

inline std::shared_ptr<const bigtorch::ByteSource> in_memory(std::string_view bytes) {
  struct Source : bigtorch::ByteSource {
    explicit Source(std::string_view bytes) : bytes(bytes) {}
    void read(std::int64_t offset, std::span<std::byte> out) const override {
      std::memcpy(out.data(), bytes.data() + offset, out.size());
    }
    [[nodiscard]] std::int64_t size() const override { return std::ssize(bytes); }
    [[nodiscard]] const std::string& name() const override { return label; }

    std::string_view bytes;
    std::string label = "input";
  };
  return std::make_shared<Source>(bytes);
}

/// Opens the checkpoint, checks that it stayed in its folder, and reads its small tensors.
inline void open_and_read(const bigtorch::CheckpointLocation& location,
                          const bigtorch::CheckpointOptions& options = {}) {
  const bigtorch::Checkpoint checkpoint(location, options);
  for (const auto& shard : checkpoint.shards()) {
    if (location.sources().empty() &&
        !canonical(shard.path).string().starts_with(canonical(folder()).string()))
      std::abort();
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
