#include "io/change_detector.h"

#include <sys/inotify.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <ctime>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "bigtorch/detail/io/file.h"
#include "io/posix.h"

namespace bigtorch::detail {

/// The inotify watches of one process. There is one instance, since a user may have only 128 and
/// closing one takes milliseconds. Each watch ends at the first write.
class WriteWatches {
 public:
  /// A child of fork gets its own, and leaves its parent's watches, queue and mutex alone.
  static WriteWatches& of_this_process() {
    static std::atomic<WriteWatches*> current = nullptr;
    WriteWatches* known = current.load();
    if (known != nullptr && known->is_ours()) return *known;
    auto fresh = std::make_unique<WriteWatches>(known);
    return current.compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
  }

  explicit WriteWatches(const WriteWatches* parents) : parents_(parents) {}

  /// Returns a negative number if the file cannot be watched.
  int add(int fd) {
    const std::lock_guard lock(mutex_);
    if (!inotify_) inotify_ = Descriptor(::inotify_init1(IN_CLOEXEC | IN_NONBLOCK));
    const int watch = watch_for(fd);
    if (watch >= 0) ++watches_[watch].users;
    return watch;
  }

  void remove(int watch) {
    if (watch < 0 || !is_ours()) return;
    const std::lock_guard lock(mutex_);
    if (--watches_[watch].users > 0) return;
    watches_.erase(watch);
    ::inotify_rm_watch(inotify_.get(), watch);
    read_events();
  }

  [[nodiscard]] bool saw_write(int watch, int fd, const struct stat& status) {
    if (watch < 0) return false;
    // Asking to watch the file again gives the same number for as long as the watch lasts. That
    // needs no queue, so it works in a child of fork too. But deletion may also end a watch.
    if (status.st_nlink > 0) return watch_for(fd) != watch;
    if (!is_ours()) return false;
    const std::lock_guard lock(mutex_);
    read_events();
    return watches_[watch].written;
  }

 private:
  struct Watch {
    /// Everyone who watches one file shares one watch.
    int users = 0;
    bool written = false;
  };

  [[nodiscard]] bool is_ours() const { return owner_ == ::getpid(); }

  [[nodiscard]] int watch_for(int fd) const {
    return ::inotify_add_watch(inotify_.get(), path_of_descriptor(fd).c_str(),
                               IN_MODIFY | IN_ONESHOT);
  }

  /// Events for a file carry no name, so they all have one size.
  void read_events() {
    for (inotify_event event{}; ::read(inotify_.get(), &event, sizeof event) > 0;) {
      const auto watch = watches_.find(event.wd);
      if (watch != watches_.end() && (event.mask & IN_MODIFY) != 0) watch->second.written = true;
    }
  }

  /// Never freed, and kept here so that leak checkers see as much.
  [[maybe_unused]] const WriteWatches* parents_;
  pid_t owner_ = ::getpid();
  Descriptor inotify_;
  std::mutex mutex_;
  std::map<int, Watch> watches_;
};

namespace {

std::int64_t nanoseconds(const timespec& time) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(time.tv_sec) * 1'000'000'000 +
                                   time.tv_nsec);
}

/// File times come from a coarse clock. Until it ticks, a new write could leave the same time.
bool is_of_this_tick(const timespec& time) {
  constexpr std::int64_t kLongestTick = 20'000'000;
  timespec now{};
  ::clock_gettime(CLOCK_REALTIME_COARSE, &now);
  return nanoseconds(time) >= nanoseconds(now) &&
         nanoseconds(time) <= nanoseconds(now) + kLongestTick;
}

}  // namespace

ChangeDetector::ChangeDetector(int fd, const struct stat& status, const std::string& name)
    : opened_(status),
      samples_(hash_of_samples(fd, name)),
      watches_(WriteWatches::of_this_process()),
      watch_(watches_.add(fd)) {
  while (is_of_this_tick(opened_.st_mtim))
    std::this_thread::sleep_for(std::chrono::microseconds(500));
  if (!is_of_this_tick(opened_.st_ctim)) harmless_ctime_ = nanoseconds(opened_.st_ctim);
}

ChangeDetector::~ChangeDetector() { watches_.remove(watch_); }

bool ChangeDetector::has_changed(int fd, const std::string& name) {
  const struct stat now = status_of(fd, name);
  if (now.st_size != opened_.st_size || now.st_ino != opened_.st_ino ||
      nanoseconds(now.st_mtim) != nanoseconds(opened_.st_mtim))
    return true;
  const std::int64_t ctime = nanoseconds(now.st_ctim);
  if (ctime == harmless_ctime_) return false;
  const bool is_final = !is_of_this_tick(now.st_ctim);
  if (watches_.saw_write(watch_, fd, now)) return true;
  if (ctime != nanoseconds(opened_.st_ctim) && hash_of_samples(fd, name) != samples_) return true;
  if (is_final) harmless_ctime_ = ctime;
  return false;
}

std::size_t ChangeDetector::hash_of_samples(int fd, const std::string& name) const {
  constexpr std::int64_t kSamples = 8;
  constexpr std::int64_t kSampleBytes = 512;
  std::array<char, kSamples * kSampleBytes> samples{};
  const std::int64_t bytes = std::min<std::int64_t>(opened_.st_size, kSampleBytes);
  for (std::int64_t i = 0; i < kSamples; ++i) {
    read_all(fd, name, (opened_.st_size - bytes) * i / (kSamples - 1),
             std::as_writable_bytes(std::span(samples).subspan(i * kSampleBytes, bytes)));
  }
  return std::hash<std::string_view>()({samples.data(), samples.size()});
}

}  // namespace bigtorch::detail
