#include "support/faults.h"

#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace faults {
namespace {

thread_local int allocations_left = 0;

struct Hooks {
  std::mutex mutex;
  std::array<Hook, 2> of;
  std::shared_ptr<std::function<void(std::size_t)>> stall;
};

Hooks& hooks() {
  static Hooks& all = *new Hooks;
  return all;
}

void set_hook(Call call, Hook hook) {
  const std::lock_guard lock(hooks().mutex);
  hooks().of.at(static_cast<int>(call)) = std::move(hook);
}

bool fails(Call call, std::size_t& count) {
  std::unique_lock lock(hooks().mutex);
  if (const auto stall = hooks().stall; stall && call == Call::kRead) {
    lock.unlock();
    (*stall)(count);
    lock.lock();
  }
  const Hook& hook = hooks().of.at(static_cast<int>(call));
  const int error = hook ? hook(count) : 0;
  if (error != 0) errno = error;
  return error != 0;
}

}  // namespace

Inject::Inject(Call call, Hook hook) : call_(call) { set_hook(call, std::move(hook)); }
Inject::~Inject() { set_hook(call_, {}); }

Stall::Stall(std::function<void(std::size_t)> before_read) {
  const std::lock_guard lock(hooks().mutex);
  hooks().stall = std::make_shared<decltype(before_read)>(std::move(before_read));
}

Stall::~Stall() {
  const std::lock_guard lock(hooks().mutex);
  hooks().stall.reset();
}

int fail_allocation(int number) { return std::exchange(allocations_left, number); }

}  // namespace faults

extern "C" ssize_t pread(int fd, void* data, std::size_t count, off_t offset) {
  return faults::fails(faults::Call::kRead, count) ? -1
                                                   : syscall(SYS_pread64, fd, data, count, offset);
}

extern "C" ssize_t preadv(int fd, const iovec* parts, int count, off_t offset) {
  std::vector<iovec> kept(parts, parts + count);
  std::size_t bytes = 0;
  for (const iovec& part : kept) bytes += part.iov_len;
  if (faults::fails(faults::Call::kRead, bytes)) return -1;
  for (iovec& part : kept) bytes -= part.iov_len = std::min(part.iov_len, bytes);
  return syscall(SYS_preadv, fd, kept.data(), count, offset, 0);
}

extern "C" ssize_t pwrite(int fd, const void* data, std::size_t count, off_t offset) {
  return faults::fails(faults::Call::kWrite, count)
             ? -1
             : syscall(SYS_pwrite64, fd, data, count, offset);
}

// A sanitizer needs its own operator new.
#ifndef BIGTORCH_SANITIZED
void* operator new(std::size_t bytes) {
  const bool fails = faults::allocations_left > 0 && --faults::allocations_left == 0;
  void* data = fails ? nullptr : std::malloc(std::max<std::size_t>(bytes, 1));
  if (data == nullptr) throw std::bad_alloc();
  return data;
}
void operator delete(void* data) noexcept { std::free(data); }
void operator delete(void* data, std::size_t /*bytes*/) noexcept { std::free(data); }
#endif
