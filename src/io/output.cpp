// Writing files.

#include <fcntl.h>
#include <ftw.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdlib>

#include "bigtorch/detail/core/system.h"
#include "bigtorch/detail/io/file.h"
#include "io/posix.h"

namespace bigtorch::detail {
namespace {

/// Not std::filesystem::remove_all: a program that links PyPI's LibTorch 2.11 first gets a broken
/// one.
void remove_tree(const std::filesystem::path& folder) {
  const auto remove = [](const char* path, const struct stat* /*status*/, int /*kind*/,
                         FTW* /*walk*/) { return ::remove(path); };
  ::nftw(folder.c_str(), remove, /*descriptors=*/4, FTW_DEPTH | FTW_PHYS);
}

void make_folder(const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error)
    fail<CheckpointError>("cannot create the folder ", folder.string(), ": ", error.message());
}

}  // namespace

OutputFile::OutputFile(Descriptor descriptor, std::string name)
    : descriptor_(std::move(descriptor)), name_(std::move(name)) {}

OutputFile::OutputFile(const std::filesystem::path& path) : name_(path) {
  descriptor_ = Descriptor(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!descriptor_) fail_errno("create", name_);
}

OutputFile OutputFile::anonymous(const std::filesystem::path& folder) {
  make_folder(folder);
  const std::string name = "the offload file in " + folder.string();
  std::string path = folder / ".bigtorch-XXXXXX";
  Descriptor descriptor(::mkostemp(path.data(), O_CLOEXEC));
  if (!descriptor || ::unlink(path.c_str()) != 0) fail_errno("create", name);
  return {std::move(descriptor), name};
}

void OutputFile::append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::pwrite(descriptor_.get(), bytes.data(), bytes.size(), size_);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_errno("write", name_);
    size_ += count;
    bytes = bytes.subspan(count);
  }
  // Starts the disk early, so that little is left for sync().
  if (const std::int64_t end = size_ / (8 * kMiB) * (8 * kMiB); end > flushed_) {
    ::sync_file_range(descriptor_.get(), flushed_, end - flushed_, SYNC_FILE_RANGE_WRITE);
    flushed_ = end;
  }
}

void OutputFile::read_back(std::int64_t offset, std::span<std::byte> out) const {
  read_all(descriptor_.get(), name_, offset, out);
}

void OutputFile::sync() const {
  if (::fdatasync(descriptor_.get()) != 0) fail_errno("write", name_);
}

std::shared_ptr<const File> OutputFile::into_source() && {
  // A full disk may show only now, and the caller is about to drop its own copy.
  sync();
  return std::make_shared<File>(std::move(descriptor_), name_);
}

FolderUpdate::FolderUpdate(std::filesystem::path folder)
    : folder_(folder.empty() ? "." : std::move(folder)), hidden_(folder_ / ".bigtorch-partial") {
  make_folder(folder_);
  lock_ = Descriptor(::open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!lock_) fail_errno("open", folder_);
  // Some network filesystems cannot lock a folder. Saving there must still work.
  while (::flock(lock_.get(), LOCK_EX) != 0 && errno == EINTR) {
  }
  remove_tree(hidden_);
  make_folder(hidden_);
}

FolderUpdate::~FolderUpdate() { remove_tree(hidden_); }

OutputFile FolderUpdate::create(const std::string& name) const {
  return OutputFile(hidden_ / name);
}

bool FolderUpdate::exists(const std::string& name) const {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(folder_ / name, ignored));
}

void FolderUpdate::publish(const std::string& name) const {
  if (::rename((hidden_ / name).c_str(), (folder_ / name).c_str()) != 0)
    fail_errno("write", folder_ / name);
}

void FolderUpdate::remove(const std::string& name) const {
  if (::unlink((folder_ / name).c_str()) != 0 && errno != ENOENT)
    fail_errno("remove", folder_ / name);
}

void FolderUpdate::barrier() const {
  if (::fsync(lock_.get()) != 0 && errno != EINVAL) fail_errno("write", folder_);
}

}  // namespace bigtorch::detail
