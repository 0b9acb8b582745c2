// Reading files.

#include "bigtorch/detail/io/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <vector>

#include "bigtorch/detail/core/system.h"
#include "bigtorch/util/text_file.h"
#include "io/change_detector.h"
#include "io/direct_read.h"
#include "io/posix.h"

namespace bigtorch {
namespace detail {
namespace {

/// If the process has no descriptor left, tries again once a millisecond, up to `retries` times.
Descriptor open_for_reading(const std::string& path, int retries = 0) {
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    // Without O_NONBLOCK, opening a pipe would wait for a writer.
    Descriptor descriptor(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (descriptor) return descriptor;
    if (errno != EMFILE || retries-- == 0) fail_errno("open", path);
  }
}

/// A new descriptor gets the lowest free number, so its number tells how many are in use. A quarter
/// of the limit is left to the application, and at least what the reader threads open at once.
bool leaves_enough_descriptors(int fd) {
  const std::int64_t limit = ::sysconf(_SC_OPEN_MAX);
  return fd < limit - std::max(limit / 4, std::int64_t{2} * kReaders);
}

/// Whether the page cache has all of these bytes.
bool is_in_page_cache(int fd, std::int64_t offset, std::int64_t bytes) {
  static const std::int64_t page = ::sysconf(_SC_PAGESIZE);
  void* mapping = ::mmap(nullptr, bytes, PROT_READ, MAP_SHARED, fd, round_down(offset, page));
  if (mapping == MAP_FAILED) return false;
  std::vector<unsigned char> pages(round_up(bytes, page) / page);
  const bool known = ::mincore(mapping, bytes, pages.data()) == 0;
  ::munmap(mapping, bytes);
  return known && std::all_of(pages.begin(), pages.end(),
                              [](unsigned char state) { return (state & 1U) != 0; });
}

/// O_DIRECT belongs to a descriptor, so a direct read opens one of its own, which takes far less
/// time than the read. Returns false if there is none to be had, or the filesystem refuses it.
bool try_direct_read(int fd, std::int64_t offset, std::span<std::byte> out) {
  const Descriptor direct(::open(path_of_descriptor(fd).c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT));
  return direct && read_direct(direct.get(), offset, out);
}

}  // namespace

Descriptor::~Descriptor() {
  if (fd_ >= 0) ::close(fd_);
}

File::File(const std::filesystem::path& path, Hold hold) : File(open_for_reading(path), path) {
  if (hold == Hold::kAlways) return;
  if (hold == Hold::kIfDescriptorsAllow && leaves_enough_descriptors(held_.get())) return;
  name_ = std::filesystem::absolute(path);
  held_ = Descriptor();
}

File::File(Descriptor descriptor, std::string name)
    : name_(std::move(name)), held_(std::move(descriptor)) {
  const struct stat status = status_of(held_.get(), name_);
  if (!S_ISREG(status.st_mode)) fail<CheckpointError>(name_, " is not a regular file");
  size_ = status.st_size;
  changes_ = std::make_unique<ChangeDetector>(held_.get(), status, name_);
  // mincore reports every page as cached to those who neither own the file nor may write to it.
  can_see_cache_ =
      ::geteuid() == 0 || ::geteuid() == status.st_uid ||
      ::faccessat(AT_FDCWD, path_of_descriptor(held_.get()).c_str(), W_OK, AT_EACCESS) == 0;
}

File::~File() = default;

Descriptor File::reopen_unless_held() const {
  // Other readers close their descriptors within moments.
  return held_ ? Descriptor() : open_for_reading(name_, /*retries=*/2000);
}

void File::require_unchanged(int fd) const {
  if (changes_->has_changed(fd, name_))
    fail<CheckpointError>(name_, " was changed while in use: load it again");
}

void File::read(std::int64_t offset, std::span<std::byte> out, Cache cache) const {
  const Descriptor reopened = reopen_unless_held();
  const int fd = held_ ? held_.get() : reopened.get();
  const bool direct = cache == Cache::kBypass && size_ >= kDirectReadBytes &&
                      std::ssize(out) >= kDirectReadBytes / 2 &&
                      !(can_see_cache_ && is_in_page_cache(fd, offset, std::ssize(out)));
  // A direct read that fails is made again plainly, which reports the fault.
  if (!direct || !try_direct_read(fd, offset, out)) read_all(fd, name_, offset, out);
  require_unchanged(fd);
}

std::shared_ptr<std::byte> File::map() const {
  const Descriptor reopened = reopen_unless_held();
  const int fd = held_ ? held_.get() : reopened.get();
  require_unchanged(fd);
  void* data = ::mmap(nullptr, size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, fd, 0);
  if (data == MAP_FAILED) fail_errno("map", name_);
  ::madvise(data, size(), MADV_HUGEPAGE);
  return {static_cast<std::byte*>(data),
          [bytes = size()](std::byte* start) { ::munmap(start, bytes); }};
}

std::string read_string(const ByteSource& source, std::int64_t offset, std::int64_t bytes) {
  if (offset < 0 || bytes < 0 || offset > source.size() || bytes > source.size() - offset) {
    fail<CheckpointError>(source.name(), " is truncated or damaged: it has ",
                          grouped(source.size()), " bytes, and refers to ", grouped(bytes),
                          " at offset ", grouped(offset));
  }
  std::string result(bytes, '\0');
  source.read(offset, std::as_writable_bytes(std::span(result)));
  return result;
}

}  // namespace detail

std::string read_text_file(const std::filesystem::path& path) {
  const detail::File file(path);
  if (file.size() > 256 * detail::kMiB)
    detail::fail<CheckpointError>(file.name(), " is too large for a text file: over 256 MiB");
  std::string text = detail::read_string(file, 0, file.size());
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
