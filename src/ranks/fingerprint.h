#pragma once

// What ranks compare to tell that they load the same weights.

#include "bigtorch/detail/plan/budgets.h"
#include "bigtorch/detail/weight/decoded_source.h"
#include "ranks/channel.h"

namespace bigtorch::detail {

/// Adds the bytes under a piece: all of them, or `allowed` bytes in runs from its start to its end.
inline void add_stored_bytes(Digest& digest, const Piece& piece, at::ScalarType dtype,
                             std::int64_t allowed) {
  constexpr std::int64_t kLongestRun = 256 * kKiB;
  constexpr std::int64_t kLeastRuns = 3;
  const std::int64_t span = extent(piece.sizes, piece.strides) * dtype_byte_size(dtype);
  const std::int64_t length =
      std::min({span, kLongestRun, allowed >= span ? span : allowed / kLeastRuns + 1});
  const std::int64_t runs = round_up(std::min(allowed, span), length) / length;
  std::string run(length, '\0');
  for (std::int64_t i = 0; i < runs; ++i) {
    const std::int64_t offset =
        piece.offset + (span - length) * i / std::max<std::int64_t>(runs - 1, 1);
    const auto bytes = std::as_writable_bytes(std::span(run));
    if (piece.file) {
      piece.file->read(offset, bytes);
    } else {
      std::ranges::copy(bytes_of(piece.memory.storage()).subspan(offset, length), bytes.begin());
    }
    digest.add(run);
  }
}

/// Adds about that `fraction` of the bytes from which a weight is made, and how they are arranged.
/// They are taken before any decoding or quantising, which another CPU might round differently.
inline void add_stored_bytes(Digest& digest, const StoredWeight& weight, double fraction) {
  constexpr std::int64_t kLeastBytes = 48 * kKiB;
  for (const Part& part : weight.parts) {
    const ByteSource* last_decoded = nullptr;
    const std::vector<Piece>& pieces = part.source.pieces();
    const auto bytes =
        std::max(kLeastBytes,
                 static_cast<std::int64_t>(fraction * static_cast<double>(part.source.nbytes())));
    digest.add(dtype_name(part.source.scalar_type()));
    for (const Piece& piece : pieces) {
      digest.add(piece.sizes).add(piece.strides).add(piece.start_index);
      const auto* decoded = dynamic_cast<const DecodedSource*>(piece.file.get());
      if (decoded == nullptr) {
        add_stored_bytes(digest, piece, part.source.scalar_type(),
                         fraction < 1 ? bytes / std::ssize(pieces) + 1 : kNoLimit);
        continue;
      }
      digest.mix(piece.offset);
      if (std::exchange(last_decoded, decoded) != decoded)
        add_stored_bytes(digest, decoded->weight(), fraction);
    }
  }
}

}  // namespace bigtorch::detail
