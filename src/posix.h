#pragma once

#include <unistd.h>

#include <cerrno>
#include <span>
#include <string>
#include <system_error>

#include "bigtorch/error.h"

namespace bigtorch::detail {

/// Throws for the system call that just failed.
[[noreturn]] inline void fail_errno(const char* action, const std::string& name) {
  const int error = errno;
  fail<CheckpointError>("cannot ", action, " ", name, ": ", std::generic_category().message(error));
}

/// Reads until `out` is full, the file ends, or an error leaves errno set. Returns the bytes read.
inline std::size_t read_some(int fd, std::int64_t offset, std::span<std::byte> out) {
  std::size_t done = 0;
  while (done < out.size()) {
    errno = 0;
    const ssize_t count =
        ::pread(fd, out.data() + done, out.size() - done, offset + static_cast<off_t>(done));
    if (count > 0) done += count;
    if (count <= 0 && errno != EINTR) break;
  }
  return done;
}

inline void read_all(int fd, const std::string& name, std::int64_t offset,
                     std::span<std::byte> out) {
  if (read_some(fd, offset, out) == out.size()) return;
  if (errno != 0) fail_errno("read", name);
  fail<CheckpointError>(name, " was truncated while in use");
}

}  // namespace bigtorch::detail
