#pragma once

// The test program has its own pread, preadv, pwrite and operator new, which the library then
// calls.

#include <cstddef>
#include <functional>

namespace faults {

/// Returns an errno to fail with, or 0. It may lower the count. Any thread calls it.
using Hook = std::function<int(std::size_t& count)>;

enum class Call { kRead, kWrite };

class Inject {
 public:
  Inject(Call call, Hook hook);
  ~Inject();
  Inject(const Inject&) = delete;
  Inject& operator=(const Inject&) = delete;

 private:
  Call call_;
};

/// Calls its function before each read, on the reading thread and with no lock held, so it may
/// block.
class Stall {
 public:
  explicit Stall(std::function<void(std::size_t count)> before_read);
  ~Stall();
  Stall(const Stall&) = delete;
  Stall& operator=(const Stall&) = delete;
};

/// This thread's allocation of that number, counted from now, throws. 0 for none. Returns how many
/// were still to go.
int fail_allocation(int number);

}  // namespace faults
