#pragma once

// Note [Shares]
// Under the `ranks` option a matrix is a placeholder of full shape on every rank, and each rank has
// a *share* of its rows. A product multiplies only those, and an all-gather joins the results. The
// plan counts only those, and only they are read at the load. Any other op borrows the rows that it
// needs, as it would of any streamed weight, and makes no call to the other ranks. So whether ranks
// call each other depends on the shares alone, on which they agreed at the load, and never on what
// one of them has resident.

#include <memory>
#include <optional>
#include <vector>

#include "bigtorch/detail/core/system.h"
#include "bigtorch/detail/weight/stored_weight.h"

namespace bigtorch::detail {

class Channel;

/// How the ranks divide the rows of one weight. Each matrix of a stack is divided in the same way.
struct Shares {
  std::shared_ptr<Channel> channel;
  /// It tells the weight from the others of that channel.
  std::uint64_t id = 0;
  /// The weight with the rows that ops will ask for.
  StoredWeight stored;
  /// Rank r has the rows of each matrix from `bounds[r]` up to `bounds[r + 1]`.
  std::vector<std::int64_t> bounds;
  /// This rank's rows of each matrix.
  std::vector<RowRange> own;

  /// This rank's rows of the matrix in which these lie, if it has them all.
  [[nodiscard]] std::optional<RowRange> own_around(RowRange rows) const {
    const RowRange share = own[rows.begin / bounds.back()];
    return share.begin <= rows.begin && rows.end <= share.end ? std::optional(share) : std::nullopt;
  }

  [[nodiscard]] std::int64_t own_bytes() const {
    std::int64_t bytes = 0;
    for (const RowRange& rows : own) bytes += stored.bytes(rows);
    return bytes;
  }
};

using SharesPtr = std::shared_ptr<const Shares>;

}  // namespace bigtorch::detail
