// Reading files.

#include "bigtorch/detail/io/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <ctime>
#include <thread>
#include <vector>

#include "bigtorch/detail/core/system.h"
#include "io/direct_read.h"
#include "io/posix.h"

namespace bigtorch {
namespace detail {
namespace {

Descriptor open_for_reading(const std::string& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  Descriptor descriptor(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!descriptor) fail_errno("open", path);
  return descriptor;
}

std::int64_t nanoseconds(const timespec& time) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(time.tv_sec) * 1'000'000'000 +
                                   time.tv_nsec);
}

/// File times come from a coarse clock. Until it ticks, a new write could leave the same time.
void outwait(std::int64_t modified_ns) {
  constexpr std::int64_t kLongestTick = 20'000'000;
  for (timespec now{}; ::clock_gettime(CLOCK_REALTIME_COARSE, &now) == 0;) {
    if (modified_ns < nanoseconds(now) || modified_ns > nanoseconds(now) + kLongestTick) return;
    std::this_thread::sleep_for(std::chrono::microseconds(500));
  }
}

}  // namespace

Descriptor::~Descriptor() {
  if (fd_ >= 0) ::close(fd_);
}

File::File(const std::filesystem::path& path, bool hold) : File(open_for_reading(path), path) {
  outwait(stamp_.modified_ns);
  if (hold) return;
  name_ = std::filesystem::absolute(path);
  plain_ = Descriptor();
  direct_ = Descriptor();
}

File::File(Descriptor descriptor, std::string name)
    : name_(std::move(name)), plain_(std::move(descriptor)), stamp_(stamp(plain_.get())) {
  if (size() < kDirectReadBytes) return;
  // Through /proc, so that it is the same file. A filesystem without direct I/O refuses this.
  const std::string self = "/proc/self/fd/" + std::to_string(plain_.get());
  direct_ = Descriptor(::open(self.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT));
  // mincore reports every page as cached to those who may not write the file.
  can_see_cache_ = ::geteuid() == 0 || ::faccessat(AT_FDCWD, self.c_str(), W_OK, AT_EACCESS) == 0;
}

File::Stamp File::stamp(int fd) const {
  struct stat status {};
  if (::fstat(fd, &status) != 0) fail_errno("read", name_);
  if (!S_ISREG(status.st_mode)) fail<CheckpointError>(name_, " is not a regular file");
  return {status.st_size, nanoseconds(status.st_mtim), status.st_ino};
}

bool File::is_cached(std::int64_t offset, std::int64_t bytes) const {
  if (!can_see_cache_) return false;
  static const std::int64_t page = ::sysconf(_SC_PAGESIZE);
  void* mapping =
      ::mmap(nullptr, bytes, PROT_READ, MAP_SHARED, plain_.get(), round_down(offset, page));
  if (mapping == MAP_FAILED) return false;
  std::vector<unsigned char> pages(round_up(bytes, page) / page);
  const bool known = ::mincore(mapping, bytes, pages.data()) == 0;
  ::munmap(mapping, bytes);
  return known && std::all_of(pages.begin(), pages.end(),
                              [](unsigned char state) { return (state & 1U) != 0; });
}

void File::read(std::int64_t offset, std::span<std::byte> out, Cache cache) const {
  const Descriptor reopened = plain_ ? Descriptor() : open_for_reading(name_);
  const int fd = plain_ ? plain_.get() : reopened.get();
  const bool direct = direct_ && cache == Cache::kBypass &&
                      std::ssize(out) >= kDirectReadBytes / 2 &&
                      !is_cached(offset, std::ssize(out));
  // A direct read that fails is made again plainly, which reports the fault.
  if (!direct || !read_direct(direct_.get(), offset, out)) read_all(fd, name_, offset, out);
  if (stamp(fd) != stamp_) fail<CheckpointError>(name_, " was changed while in use: load it again");
}

std::string File::read_string(std::int64_t offset, std::int64_t bytes) const {
  if (offset < 0 || bytes < 0 || offset > size() || bytes > size() - offset) {
    fail<CheckpointError>(name_, " is truncated or damaged: it has ", grouped(size()),
                          " bytes, and refers to ", grouped(bytes), " at offset ", grouped(offset));
  }
  std::string result(bytes, '\0');
  read(offset, std::as_writable_bytes(std::span(result)), Cache::kFill);
  return result;
}

std::shared_ptr<std::byte> File::map() const {
  const Descriptor reopened = plain_ ? Descriptor() : open_for_reading(name_);
  void* data = ::mmap(nullptr, size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                      plain_ ? plain_.get() : reopened.get(), 0);
  if (data == MAP_FAILED) fail_errno("map", name_);
  ::madvise(data, size(), MADV_HUGEPAGE);
  return {static_cast<std::byte*>(data),
          [bytes = size()](std::byte* start) { ::munmap(start, bytes); }};
}

}  // namespace detail

std::string read_text_file(const std::filesystem::path& path) {
  const detail::File file(path);
  if (file.size() > 256 * detail::kMiB)
    detail::fail<CheckpointError>(file.name(), " is too large for a text file: over 256 MiB");
  std::string text = file.read_string(0, file.size());
  if (text.starts_with("\xEF\xBB\xBF")) return text.substr(3);
  if (!text.starts_with("\xFF\xFE") && !text.starts_with("\xFE\xFF")) return text;
  const bool big_endian = text[0] == '\xFE';
  std::u16string units;
  for (std::size_t i = 2; i + 1 < text.size(); i += 2) {
    const auto high = static_cast<unsigned char>(text[big_endian ? i : i + 1]);
    units += static_cast<char16_t>(high * 256 +
                                   static_cast<unsigned char>(text[big_endian ? i + 1 : i]));
  }
  try {
    // The standard library's one conversion from UTF-16 that is not deprecated.
    return std::filesystem::path(units).string();
  } catch (const std::filesystem::filesystem_error&) {
    detail::fail<CheckpointError>(file.name(), " is not valid UTF-16 text");
  }
}

}  // namespace bigtorch
