#pragma once

#include <malloc.h>

#include <filesystem>
#include <fstream>

#include <gtest/gtest.h>

namespace bigtorch {

#ifdef BIGTORCH_SANITIZED
#define SKIP_IF_SANITIZED() GTEST_SKIP() << "a sanitizer has its own use of memory"
#else
#define SKIP_IF_SANITIZED() (void)0
#endif

/// A field of /proc/self/status: bytes for a size, else a count.
inline std::int64_t process_status(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field))
      return std::stoll(line.substr(field.size() + 1)) * (line.ends_with("kB") ? 1024 : 1);
  }
  throw std::runtime_error("no " + field);
}

/// How far the resident set rises while `work` runs.
template <class Work>
std::int64_t memory_growth(const Work& work) {
  malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << "5";
  const std::int64_t before = process_status("VmRSS");
  work();
  return process_status("VmHWM") - before;
}

inline std::int64_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

}  // namespace bigtorch
