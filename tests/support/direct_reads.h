#pragma once

#include <fcntl.h>

#include "support/files.h"

namespace bigtorch {

/// Reads of the file go to the disk afterwards.
inline void drop_from_cache(const fs::path& path) {
  const int fd = ::open(path.c_str(), O_RDONLY);
  EXPECT_EQ(::fdatasync(fd), 0);
  EXPECT_EQ(::posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED), 0);
  ::close(fd);
}

/// Pads the header of a saved model, so that its data starts 8 bytes past a 64-byte boundary, as it
/// may in a file from Python's safetensors.
inline fs::path misalign(const TempFolder& folder) {
  const std::string bytes = read_bytes(folder / "model.safetensors");
  std::uint64_t length = 0;
  std::memcpy(&length, bytes.data(), sizeof length);
  std::string header = bytes.substr(sizeof length, length);
  header.resize((header.size() + 63) / 64 * 64, ' ');
  return folder.write("model.safetensors",
                      safetensors_file(header, bytes.substr(sizeof length + length)));
}

}  // namespace bigtorch
