// See Note [Fork and exit].

#include "bigtorch/detail/core/background.h"

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <memory>
#include <mutex>

namespace bigtorch::detail {
namespace {

thread_local int background_depth = 0;
std::atomic<bool> exiting = false;
std::atomic<int> forks = 0;

struct Gate {
  std::mutex mutex;
  std::condition_variable changed;
  /// Threads in a BackgroundWork scope, and threads that are forking.
  int inside = background_depth > 0 ? 1 : 0;
  int forking = 0;

  /// The caller may be inside itself, if a user's ByteSource forks or exits.
  void await_others(std::unique_lock<std::mutex>& lock) {
    changed.wait(lock, [&] { return inside == (background_depth > 0 ? 1 : 0); });
  }
};

Gate& gate();

void before_fork() {
  std::unique_lock lock(gate().mutex);
  ++gate().forking;
  gate().await_others(lock);
}

void after_fork_in_parent() {
  const std::lock_guard lock(gate().mutex);
  --gate().forking;
  gate().changed.notify_all();
}

/// The old mutex and condition may list threads that the child does not have.
void after_fork_in_child() {
  std::construct_at(&gate());
  ++forks;
}

void before_exit() {
  std::unique_lock lock(gate().mutex);
  exiting = true;
  gate().await_others(lock);
}

/// Never destroyed, since a model may outlive any static.
Gate& gate() {
  static Gate& only = *[] {
    ::pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    std::atexit(before_exit);
    return new Gate;
  }();
  return only;
}

}  // namespace

BackgroundWork::BackgroundWork() {
  if (background_depth == 0) {
    std::unique_lock lock(gate().mutex);
    gate().changed.wait(lock, [] { return gate().forking == 0; });
    ++gate().inside;
  }
  ++background_depth;
}

BackgroundWork::~BackgroundWork() {
  if (--background_depth > 0) return;
  const std::lock_guard lock(gate().mutex);
  --gate().inside;
  gate().changed.notify_all();
}

bool is_exiting() { return exiting; }

int fork_count() { return forks; }

void clean_up(const std::function<void()>& work) noexcept {
  try {
    const BackgroundWork scope;
    if (!exiting) work();
  } catch (const std::exception&) {
    return;
  }
}

}  // namespace bigtorch::detail
