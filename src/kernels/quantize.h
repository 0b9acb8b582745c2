#pragma once

#include <cstdint>

namespace bigtorch::detail::kernels {

/// Each writes the blocks for `count` values, which is a whole number of blocks. Each returns false
/// if a value is not finite, or is too large for an fp16 scale.
[[nodiscard]] bool quantize_q8_0(const float* values, std::int64_t count, std::uint8_t* blocks);
[[nodiscard]] bool quantize_q4_k(const float* values, std::int64_t count, std::uint8_t* blocks);

}  // namespace bigtorch::detail::kernels
