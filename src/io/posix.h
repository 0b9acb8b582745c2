#pragma once

#include <sys/stat.h>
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

[[nodiscard]] inline struct stat status_of(int fd, const std::string& name) {
  struct stat status {};
  if (::fstat(fd, &status) != 0) fail_errno("read", name);
  return status;
}

/// A path that leads to the very file that is open, even after it was renamed or deleted.
[[nodiscard]] inline std::string path_of_descriptor(int fd) {
  return "/proc/self/fd/" + std::to_string(fd);
}

/// Fills `out` or throws CheckpointError.
inline void read_all(int fd, const std::string& name, std::int64_t offset,
                     std::span<std::byte> out) {
  while (!out.empty()) {
    const ssize_t count = ::pread(fd, out.data(), out.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_errno("read", name);
    if (count == 0) fail<CheckpointError>(name, " was truncated while in use");
    out = out.subspan(count);
    offset += count;
  }
}

}  // namespace bigtorch::detail
