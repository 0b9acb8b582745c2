#include "bigtorch/detail/core/system.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>

#include "bigtorch/detail/core/accelerator.h"
#include "bigtorch/detail/core/background.h"
#include "bigtorch/error.h"

namespace bigtorch::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kHugePage = 2 * kMiB;
constexpr std::int64_t kUnlimited = std::numeric_limits<std::int64_t>::max();

/// The number after `key` at the start of a line, or with no key the first in the file.
std::optional<std::int64_t> read_number(const fs::path& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::int64_t number = 0;
    if (line.starts_with(key) && std::istringstream(line.substr(key.size())) >> number)
      return number;
  }
  return std::nullopt;
}

/// What one cgroup can still take. Its page cache counts as used, but gives way.
std::int64_t cgroup_room(const fs::path& folder, bool v2) {
  const auto limit = [&](const char* name) {
    return read_number(folder / name).value_or(kUnlimited);
  };
  const std::int64_t most =
      v2 ? std::min(limit("memory.max"), limit("memory.high")) : limit("memory.limit_in_bytes");
  if (most == kUnlimited) return most;
  std::int64_t used =
      read_number(folder / (v2 ? "memory.current" : "memory.usage_in_bytes")).value_or(0);
  for (const std::string list : {"active_file ", "inactive_file "}) {
    used -= read_number(folder / "memory.stat", v2 ? list : "total_" + list).value_or(0);
  }
  return most - std::clamp<std::int64_t>(used, 0, most);
}

}  // namespace

HostMemory::HostMemory(std::int64_t bytes)
    : bytes_(round_up(std::max<std::int64_t>(bytes, 1), kPage)) {
  // Whole huge pages, so that the trimming below holds for any base page size.
  const bool huge = bytes_ >= kHugePage;
  const std::int64_t used = huge ? round_down(bytes_, kHugePage) : 0;
  if (huge) bytes_ = round_up(bytes_, kHugePage);
  const std::int64_t slack = huge ? kHugePage : 0;
  void* start =
      ::mmap(nullptr, bytes_ + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) {
    fail<BudgetError>("the CPU is out of memory: it could not give another ", grouped(bytes),
                      " bytes. Lower max_memory for device cpu");
  }
  data_ = static_cast<std::byte*>(start);
  payload_ = bytes;
  if (!huge) return;
  const auto address = reinterpret_cast<std::intptr_t>(start);
  const std::int64_t before = round_up(address, kHugePage) - address;
  if (before > 0) ::munmap(start, before);
  data_ += before;
  ::munmap(data_ + bytes_, slack - before);
  ::madvise(data_, used, MADV_HUGEPAGE);
  // A huge page under the tail would hold memory that no budget counts.
  if (bytes_ > used) ::madvise(data_ + used, bytes_ - used, MADV_NOHUGEPAGE);
}

HostMemory::~HostMemory() {
  if (pinned_) clean_up([&] { accelerator_hooks().unpin(data_); });
  ::munmap(data_, bytes_);
}

void HostMemory::pin() {
  pinned_ = pinned_ || accelerator_hooks().pin(data_, round_up(payload_, kPage));
}

void discard_pages(std::span<std::byte> bytes) {
  const std::int64_t page = ::sysconf(_SC_PAGESIZE);
  const auto address = reinterpret_cast<std::intptr_t>(bytes.data());
  const std::int64_t head = round_up(address, page) - address;
  const std::int64_t whole = round_down(std::ssize(bytes) - head, page);
  if (whole > 0) ::madvise(bytes.data() + head, whole, MADV_DONTNEED);
}

std::int64_t available_ram(const fs::path& root) {
  const auto free_kib = read_number(root / "proc/meminfo", "MemAvailable:");
  if (!free_kib) fail("cannot tell the free RAM from /proc/meminfo: give max_memory");
  std::int64_t room = *free_kib * kKiB;
  std::ifstream groups(root / "proc/self/cgroup");
  // Each line is ID:CONTROLLERS:PATH, and v2 has no controllers.
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    const bool v2 = controllers.empty();
    if (!v2 && ("," + controllers + ",").find(",memory,") == std::string::npos) continue;
    // A container may see its own group at the mount's root, so every level is tried.
    fs::path folder = root / (v2 ? "sys/fs/cgroup" : "sys/fs/cgroup/memory");
    room = std::min(room, cgroup_room(folder, v2));
    for (const auto& level : fs::path(path).relative_path())
      room = std::min(room, cgroup_room(folder /= level, v2));
  }
  return room;
}

}  // namespace bigtorch::detail
