#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>

#include "bigtorch/detail/core/api.h"

namespace bigtorch::detail {

inline constexpr std::int64_t kKiB = 1024;
inline constexpr std::int64_t kMiB = 1024 * kKiB;

/// The unit of direct reads.
inline constexpr std::int64_t kPage = 4 * kKiB;

/// Below this, a direct read saves less than its alignment costs.
inline constexpr std::int64_t kDirectReadBytes = 256 * kKiB;

[[nodiscard]] constexpr std::int64_t round_down(std::int64_t value, std::int64_t unit) {
  return value / unit * unit;
}

[[nodiscard]] constexpr std::int64_t round_up(std::int64_t value, std::int64_t unit) {
  return round_down(value + unit - 1, unit);
}

/// As torch's allocators align. See Note [Alignment].
[[nodiscard]] constexpr std::int64_t alignment(bool on_accelerator) {
  return on_accelerator ? 256 : 64;
}

/// Threads that read at once: enough to keep a disk's queue full while some copy or convert.
inline constexpr int kReaders = 8;

/// The most that one read takes: enough for a disk's full rate, and little enough to cancel
/// quickly.
inline constexpr std::int64_t kChunkBytes = 2 * kMiB;

/// Page-aligned memory, on huge pages where they fit whole. Throws BudgetError.
class BIGTORCH_API HostMemory {
 public:
  explicit HostMemory(std::int64_t bytes);
  ~HostMemory();
  HostMemory(const HostMemory&) = delete;
  HostMemory& operator=(const HostMemory&) = delete;

  /// Best effort: copies from unpinned memory are slower, and as correct.
  void pin();
  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  std::byte* data_ = nullptr;
  std::int64_t bytes_;
  std::int64_t payload_ = 0;
  bool pinned_ = false;
};

/// Frees the pages that lie wholly within these bytes of a HostMemory.
void discard_pages(std::span<std::byte> bytes);

/// RAM that this process can still take: the least that the machine and each enclosing cgroup, v1
/// or v2, allow. `root` is where /proc and /sys are found.
[[nodiscard]] BIGTORCH_API std::int64_t available_ram(const std::filesystem::path& root = "/");

}  // namespace bigtorch::detail
