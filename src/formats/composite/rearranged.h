#pragma once

// Matrices that are rearranged as they are read. A codec needs each row of a weight to be a range
// of bytes, which it is not in a file of GPTQ or AWQ.

#include "formats/computed.h"

namespace bigtorch::detail {

/// The same values as `matrix.transpose(0, 1)`, of which a few rows are much quicker to read.
[[nodiscard]] LazyTensor transposed_as_read(const LazyTensor& matrix);

/// AWQ's words of shape [K, N/8] as [N, K/8], with the nibbles of each word in order.
[[nodiscard]] LazyTensor awq_rows(const LazyTensor& words);

enum class ZeroCoding : std::uint8_t { kPlain, kLessOne, kAwqOrder };

/// From words of shape [groups, ⌈rows·bits/32⌉], a byte for each zero, in the shape [rows, groups].
[[nodiscard]] LazyTensor unpacked_zeros(const LazyTensor& words, int bits, std::int64_t rows,
                                        ZeroCoding coding);

}  // namespace bigtorch::detail
