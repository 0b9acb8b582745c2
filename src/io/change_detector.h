#pragma once

// Note [Seeing that a file has changed]
//
// A new size, inode or modification time proves a change, but a writer can put the modification
// time back, as `cp -p` and `rsync --inplace` do. Nobody can put back the status change time
// (ctime), so an unchanged ctime proves that nothing happened, and that is all that most reads
// check. A new ctime proves nothing: rename, link, unlink and chmod set it too, and seeing that one
// of those happened does not rule out a write beside it. So a new ctime is settled by two
// witnesses:
//
// - An inotify watch reports every write and truncation made on this machine.
// - A few samples of the content, taken at open, show other weights that came in a way which
//   inotify misses: from another machine, through a mapping, or when no watch was to be had.

#include <sys/stat.h>

#include <atomic>
#include <cstdint>
#include <string>

namespace bigtorch::detail {

class WriteWatches;

/// Tells whether a file still has the content that it had when it was opened. Any thread may ask.
class ChangeDetector {
 public:
  /// `name` is for error messages.
  ChangeDetector(int fd, const struct stat& status, const std::string& name);
  ~ChangeDetector();
  ChangeDetector(const ChangeDetector&) = delete;
  ChangeDetector& operator=(const ChangeDetector&) = delete;

  /// Ask after a read, so that a write during the read counts.
  [[nodiscard]] bool has_changed(int fd, const std::string& name);

 private:
  [[nodiscard]] std::size_t hash_of_samples(int fd, const std::string& name) const;

  struct stat opened_;
  std::size_t samples_;
  WriteWatches& watches_;
  int watch_;
  /// The last ctime at which the content was found to be the same.
  std::atomic<std::int64_t> harmless_ctime_ = -1;
};

}  // namespace bigtorch::detail
