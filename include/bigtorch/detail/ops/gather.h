#pragma once

// Reads scattered rows of an offloaded weight into a tensor of their own.

#include <ATen/ops/tensor.h>

#include <span>
#include <vector>

#include "bigtorch/detail/ops/copy.h"

namespace bigtorch::detail {

/// Calls `visit(position, run)` for each run of consecutive numbers.
template <class Visit>
void for_each_run(std::span<const std::int64_t> numbers, const Visit& visit) {
  for (std::int64_t first = 0, end = 1; first < std::ssize(numbers); first = end++) {
    while (end < std::ssize(numbers) && numbers[end] == numbers[end - 1] + 1) ++end;
    visit(first, RowRange{numbers[first], numbers[end - 1] + 1});
  }
}

/// Some of a weight's rows, which must stand alone, from memory that has them all.
[[nodiscard]] inline StoredRows pick_stored(StoredRows whole, const std::vector<std::int64_t>& rows,
                                            c10::Device device) {
  const at::Tensor numbers =
      at::tensor(rows, at::kLong).to(whole.parts[0].device(), /*non_blocking=*/true);
  for (at::Tensor& part : whole.parts)
    part = part.index_select(0, numbers).to(device, /*non_blocking=*/true);
  whole.rows = {0, std::ssize(rows)};
  return whole;
}

/// The same from the weight's source.
[[nodiscard]] inline StoredRows read_stored(const Offloaded& weight,
                                            const std::vector<std::int64_t>& rows) {
  const RowRange all{0, std::ssize(rows)};
  StoredRows stored = allocate_rows(weight.readable, all);
  std::vector<Transfer> transfers;
  for_each_run(rows, [&](std::int64_t position, RowRange run) {
    for (std::size_t i = 0; i < stored.parts.size(); ++i) {
      transfers.push_back(
          {weight.readable.parts[i].rows(run), stored.parts[i].narrow(0, position, run.size())});
    }
  });
  Readers& readers = weight.pool->readers();
  Tally& tally = *weight.streamed->tally;
  const Readers::Ticket job =
      readers.start(weight.name, transfers, {.bytes_read = &tally.bytes_read});
  tally.stall([&] { return readers.wait(job); });
  for (at::Tensor& part : stored.parts) part = part.to(weight.device, /*non_blocking=*/true);
  return stored;
}

/// The stored bytes of rows that stand alone, one after another, on the weight's device.
[[nodiscard]] inline StoredRows gather_stored(const Offloaded& weight,
                                              const std::vector<std::int64_t>& rows) {
  if (weight.streamed == nullptr) return pick_stored(weight.resident, rows, weight.device);
  const auto steady = weight.pool->hold_steady();
  const WeightRows whole = WeightRows::all_of(*weight.streamed);
  const double share = WeightRows{weight.streamed, {0, std::ssize(rows)}}.share_of(whole);
  PoolDevice& place = *weight.place;
  if (const auto entry = place.residents.use(whole, stream_of(weight.device), share)) {
    ++weight.streamed->tally->resident_hits;
    return pick_stored(entry->stored, rows, weight.device);
  }
  const auto in_ram = weight.streamed->may_stay_in_ram ? place.ram->use(whole, {}, share) : nullptr;
  StoredRows stored =
      in_ram ? pick_stored(in_ram->stored, rows, weight.device) : read_stored(weight, rows);
  if (in_ram) weight.streamed->tally->bytes_read += weight.readable.bytes(stored.rows);
  consider_keeping(*weight.pool, place, whole, share, nullptr, in_ram != nullptr);
  return stored;
}

/// Fills `result` with these slices of a view, each of which lies within one row of its weight.
inline void gather_small(const at::Tensor& result, const at::Tensor& view,
                         std::span<const std::int64_t> indices) {
  const Offloaded& weight = weight_of(view);
  const StoredWeight& readable = weight.readable;
  std::vector<std::int64_t> rows(indices.begin(), indices.end());
  for (std::int64_t& row : rows)
    row = (view.storage_offset() + row * view.stride(0)) / readable.row_length;
  const StoredRows stored = gather_stored(weight, rows);
  at::Tensor values = stored.parts[0];
  if (readable.codec) {
    values = at::empty({stored.rows.size(), readable.row_length}, view.options());
    readable.codec->decode(stored, values);
  }
  std::vector<std::int64_t> strides = view.strides().vec();
  strides[0] = readable.row_length;
  result.copy_(view_of(values.storage(), readable.dtype, result.sizes(), strides,
                       view.storage_offset() % readable.row_length));
}

/// `view.index_select(0, indices)`, for sorted indices that are distinct and in range.
[[nodiscard]] inline at::Tensor gather(const at::Tensor& view,
                                       std::span<const std::int64_t> indices) {
  const Offloaded& weight = weight_of(view);
  const StoredWeight& readable = weight.readable;
  at::Tensor result = at::empty_like(view.narrow(0, 0, std::ssize(indices)));
  // Small rows would each cost more as a slot in the window than as data, so they go past it, a
  // batch at a time. That takes no more memory than the result does.
  constexpr std::int64_t kBatchBytes = 512 * kKiB;
  const bool small = readable.row_bytes() <= kBatchBytes / 4 && weight.shows_values(view) &&
                     (!readable.codec || readable.codec->rows_stand_alone()) &&
                     view.stride(0) % readable.row_length == 0 &&
                     weight.rows_of(view.narrow(0, 0, 1)).size() == 1;
  if (!small) {
    for_each_run(indices, [&](std::int64_t position, RowRange run) {
      copy_view(result.narrow(0, position, run.size()), view.narrow(0, run.begin, run.size()));
    });
    return result;
  }
  const std::int64_t batch = std::min<std::int64_t>(kBatchBytes / readable.row_bytes(), 256);
  for (std::int64_t first = 0; first < std::ssize(indices); first += batch) {
    const std::int64_t count = std::min(batch, std::ssize(indices) - first);
    gather_small(result.narrow(0, first, count), view, indices.subspan(first, count));
  }
  return result;
}

}  // namespace bigtorch::detail
