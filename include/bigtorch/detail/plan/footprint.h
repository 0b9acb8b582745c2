#pragma once

// The room that bytes take in a window. The planners and the window both ask here.

#include "bigtorch/detail/core/system.h"
#include "bigtorch/detail/weight/stored_weight.h"

namespace bigtorch::detail {

/// The most that one block of decoded values takes in a product or a copy.
inline constexpr std::int64_t kDecodedBlockBytes = 8 * kMiB;

/// The bytes, and the gap that may be needed before them: up to a page for a direct read, and up to
/// one unit for rows from within a tensor, which keep their alignment. See Note [Alignment].
[[nodiscard]] constexpr std::int64_t footprint(std::int64_t bytes, bool on_accelerator,
                                               bool whole = true) {
  const std::int64_t unit = alignment(on_accelerator);
  const bool direct = !on_accelerator && bytes >= kDirectReadBytes;
  return round_up(bytes, unit) + (direct ? kPage : whole ? 0 : unit);
}

/// Decoded values, and the gaps that align them on any device.
[[nodiscard]] constexpr std::int64_t decoding_footprint(std::int64_t bytes) {
  return bytes + 2 * alignment(/*on_accelerator=*/true);
}

[[nodiscard]] inline std::int64_t footprint(const Part& part, RowRange rows, bool on_accelerator) {
  return footprint(part.bytes(rows), on_accelerator, rows == part.all_rows());
}

[[nodiscard]] inline std::int64_t footprint(const StoredWeight& weight, RowRange rows,
                                            bool on_accelerator) {
  std::int64_t sum = 0;
  for (std::size_t i = 0; i < weight.parts.size(); ++i)
    sum += footprint(weight.parts[i], weight.rows_needed(i, rows), on_accelerator);
  return sum;
}

}  // namespace bigtorch::detail
