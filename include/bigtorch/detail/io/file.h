#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "bigtorch/checkpoint/byte_source.h"

namespace bigtorch::detail {

enum class Cache : std::uint8_t {
  /// Reads directly from the disk, unless the page cache already has the bytes.
  kBypass,
  /// Reads through the page cache, so that the next read is a copy.
  kFill,
};

/// A file descriptor that closes itself.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(other.fd_) { other.fd_ = -1; }
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_;
};

class ChangeDetector;

/// A regular file, which holds at most one descriptor. A read throws once the file has been written
/// to. Renaming, linking, deleting it or changing its permissions is harmless while it is held
/// open.
class File final : public ByteSource {
 public:
  enum class Hold : std::uint8_t {
    kAlways,
    /// Unless the process is near its limit of open files.
    kIfDescriptorsAllow,
    /// Each read opens the path again.
    kNever,
  };

  explicit File(const std::filesystem::path& path, Hold hold = Hold::kAlways);
  File(Descriptor descriptor, std::string name);
  ~File() override;

  void read(std::int64_t offset, std::span<std::byte> out, Cache cache) const;
  void read(std::int64_t offset, std::span<std::byte> out) const override {
    read(offset, out, Cache::kFill);
  }
  [[nodiscard]] std::int64_t size() const override { return size_; }
  [[nodiscard]] const std::string& name() const override { return name_; }

  /// A private mapping of the whole file: writes to it never reach the file.
  [[nodiscard]] std::shared_ptr<std::byte> map() const;

 private:
  /// Opens the path again if the file is not held, and is empty otherwise.
  [[nodiscard]] Descriptor reopen_unless_held() const;
  void require_unchanged(int fd) const;

  std::string name_;
  Descriptor held_;
  std::int64_t size_ = 0;
  bool can_see_cache_ = false;
  std::unique_ptr<ChangeDetector> changes_;
};

/// Throws CheckpointError if the source is too short.
[[nodiscard]] std::string read_string(const ByteSource& source, std::int64_t offset,
                                      std::int64_t bytes);

/// Reads from any source. Only a file has a use for `cache`.
inline void read_bytes(const ByteSource& source, std::int64_t offset, std::span<std::byte> out,
                       Cache cache) {
  const auto* file = dynamic_cast<const File*>(&source);
  file != nullptr ? file->read(offset, out, cache) : source.read(offset, out);
}

/// A new file, written front to back. Errors name it.
class OutputFile {
 public:
  explicit OutputFile(const std::filesystem::path& path);

  /// A file in `folder` that has no name, so that nothing else can open it and it vanishes with the
  /// process.
  [[nodiscard]] static OutputFile anonymous(const std::filesystem::path& folder);

  void append(std::span<const std::byte> bytes);
  void append(const std::string& text) { append(std::as_bytes(std::span(text))); }
  [[nodiscard]] std::int64_t size() const { return size_; }

  /// Reads what was appended to an anonymous file. It is safe while another thread appends.
  void read_back(std::int64_t offset, std::span<std::byte> out) const;

  /// Waits until the bytes are on the disk.
  void sync() const;
  [[nodiscard]] std::shared_ptr<const File> into_source() &&;

 private:
  OutputFile(Descriptor descriptor, std::string name);

  Descriptor descriptor_;
  std::string name_;
  std::int64_t size_ = 0;
  std::int64_t flushed_ = 0;
};

/// New files for a folder, written out of sight and then published by atomic renames. What is not
/// published is removed, after a crash by the next writer. Writers of one folder take turns.
class FolderUpdate {
 public:
  explicit FolderUpdate(std::filesystem::path folder);
  ~FolderUpdate();
  FolderUpdate(const FolderUpdate&) = delete;
  FolderUpdate& operator=(const FolderUpdate&) = delete;

  [[nodiscard]] OutputFile create(const std::string& name) const;
  [[nodiscard]] bool exists(const std::string& name) const;
  void publish(const std::string& name) const;
  void remove(const std::string& name) const;
  /// Orders what was published or removed so far before what follows, across a power cut too.
  void barrier() const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path hidden_;
  Descriptor lock_;
};

}  // namespace bigtorch::detail
