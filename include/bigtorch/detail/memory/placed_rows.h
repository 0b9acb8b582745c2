#pragma once

#include <memory>

#include "bigtorch/detail/io/alignment.h"
#include "bigtorch/detail/io/readers.h"
#include "bigtorch/detail/memory/streamed_weight.h"
#include "bigtorch/detail/weight/decoded_source.h"

namespace bigtorch::detail {

/// Stands behind memory that an op has only while it runs.
struct Lent : SubStorage {};

/// Where in a buffer some rows of a streamed weight lie. See Note [Alignment].
class PlacedRows {
 public:
  /// They take their footprint from `begin` on.
  PlacedRows(const WeightRows& wanted, std::int64_t begin, c10::Device device, Cache cache)
      : wanted_(wanted) {
    const StoredWeight& weight = wanted.weight->stored;
    const std::int64_t unit = alignment(!device.is_cpu());
    for (std::size_t i = 0; i < weight.parts.size(); ++i) {
      const Part& part = weight.parts[i];
      const RowRange rows = weight.rows_needed(i, wanted.rows);
      const bool any_phase = weight.codec || part.dtype == at::kBFloat16 || part.dtype == at::kHalf;
      // A copy out of the page cache aligns at no cost.
      const bool direct =
          device.is_cpu() && cache == Cache::kBypass && part.bytes(rows) >= kDirectReadBytes;
      const std::int64_t phase =
          direct ? phase_of(part.source, part.dtype, any_phase ? 1 : unit) : 0;
      const std::int64_t period = direct ? kPage : unit;
      const std::int64_t address = phase + part.bytes({0, rows.begin});
      offsets_.push_back(begin + (address % period - begin % period + period) % period);
      begin += footprint(part, rows, !device.is_cpu());
      check_invariant(offsets_.back() + part.bytes(rows) <= begin, "rows lie within their slot");
    }
  }

  [[nodiscard]] const WeightRows& wanted() const { return wanted_; }

  /// The parts, as tensors over `buffer` that `backing` stands behind.
  [[nodiscard]] StoredRows in(const c10::Storage& buffer,
                              const std::shared_ptr<SubStorage>& backing) const {
    const StoredWeight& weight = wanted_.weight->stored;
    StoredRows stored{wanted_.rows, {}};
    for (std::size_t i = 0; i < weight.parts.size(); ++i) {
      const Part& part = weight.parts[i];
      const RowRange rows = weight.rows_needed(i, wanted_.rows);
      stored.parts.push_back(view_of(sub_storage(buffer, offsets_[i], part.bytes(rows), backing),
                                     part.dtype, part.sizes(rows)));
    }
    return stored;
  }

  /// Starts to read them into `buffer`, from `copy` if that is given. It has at least these rows.
  [[nodiscard]] Readers::Ticket read(const c10::Storage& buffer, Readers& readers,
                                     Readers::JobOptions options,
                                     const StoredRows* copy = nullptr) const {
    const StreamedWeight& weight = *wanted_.weight;
    std::vector<Transfer> transfers;
    add_transfers(weight.stored, in(buffer, std::make_shared<SubStorage>()), transfers);
    if (copy != nullptr) {
      const StoredRows rows = weight.stored.narrow(*copy, wanted_.rows);
      for (std::size_t i = 0; i < transfers.size(); ++i)
        transfers[i].source = LazyTensor(rows.parts[i]);
    }
    options.bytes_read = &weight.tally->bytes_read;
    return readers.start(weight.name, transfers, std::move(options));
  }

 private:
  WeightRows wanted_;
  c10::SmallVector<std::int64_t, 1> offsets_;
};

}  // namespace bigtorch::detail
