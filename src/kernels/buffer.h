#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace bigtorch::detail::kernels {

/// Zeroed memory in cache lines of its own. No vector load then straddles two lines, and no thread
/// slows another by writing next to what it reads.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(std::int64_t count) : lines_(count * sizeof(T) / sizeof(Line) + 1) {}

  [[nodiscard]] T* data() { return reinterpret_cast<T*>(lines_.data()); }
  [[nodiscard]] const T* data() const { return reinterpret_cast<const T*>(lines_.data()); }

 private:
  struct alignas(64) Line {
    std::array<T, 64 / sizeof(T)> values;
  };

  std::vector<Line> lines_;
};

}  // namespace bigtorch::detail::kernels
