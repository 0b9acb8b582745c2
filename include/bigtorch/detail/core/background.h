#pragma once

// Note [Fork and exit]
// Reader threads work while the application does something else, such as fork or exit. So all that
// they do lies within a BackgroundWork scope, and both of those wait until no thread is in one. A
// child therefore inherits no held lock and no half-done direct read, and no thread meets
// LibTorch's destroyed statics. A child has none of the threads, and starts its own when it reads.

#include <functional>

namespace bigtorch::detail {

/// Holds back fork and exit while it lives. Scopes nest. The outermost waits for a fork in
/// progress, so it must begin with no lock held that another such scope needs.
class BackgroundWork {
 public:
  BackgroundWork();
  ~BackgroundWork();
  BackgroundWork(const BackgroundWork&) = delete;
  BackgroundWork& operator=(const BackgroundWork&) = delete;
};

/// Once this is true, LibTorch may no longer be called.
[[nodiscard]] bool is_exiting();

/// How many forks lie between the first process and this one.
[[nodiscard]] int fork_count();

/// Runs a destructor's device calls, unless the process is exiting. A device that has failed
/// reports that at its next use.
void clean_up(const std::function<void()>& work) noexcept;

}  // namespace bigtorch::detail
