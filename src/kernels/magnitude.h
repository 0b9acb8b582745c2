#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace bigtorch::detail::kernels {

/// Compares bits as integers, which compilers vectorise, and which puts a NaN above everything.
[[nodiscard]] inline float largest_magnitude(const float* values, std::int64_t count) {
  std::int32_t largest = 0;
  for (std::int64_t j = 0; j < count; ++j)
    largest = std::max(largest, std::bit_cast<std::int32_t>(values[j]) & 0x7FFFFFFF);
  return std::bit_cast<float>(largest);
}

}  // namespace bigtorch::detail::kernels
