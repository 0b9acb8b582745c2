#pragma once

// How rows of a streamed weight come to stay: by a copy out of the window, or by a read of their
// own.

#include <vector>

#include "bigtorch/detail/io/fill.h"
#include "bigtorch/detail/memory/pool.h"

namespace bigtorch::detail {

/// Rows that are about to be read into the room claimed for them.
class Arrival {
 public:
  Arrival(const WeightRows& rows, Residents& residents, Residents::Claim claim)
      : rows_(rows), residents_(residents), claim_(std::move(claim)) {}

  /// The requests point into this object.
  void add_requests(std::vector<ReadRequest>& requests) {
    const StreamedWeight& weight = *rows_.weight;
    for (std::size_t i = 0; i < weight.stored.parts.size(); ++i)
      sources_.push_back(weight.stored.parts[i].rows(weight.stored.rows_needed(i, rows_.rows)));
    for (std::size_t i = 0; i < sources_.size(); ++i) {
      requests.push_back({&weight.name, &sources_[i], weight.stored.parts[i].dtype,
                          residents_.device(), /*pinned=*/residents_.device() != weight.device});
      requests.back().is_leased = true;
    }
  }

  /// Takes the tensors that were read for its requests, and moves `tensor` past them.
  Residents::Held finish(std::vector<at::Tensor>::const_iterator& tensor, bool is_outsize = false) {
    StoredRows stored{rows_.rows, {}};
    for (std::size_t i = 0; i < sources_.size(); ++i) stored.parts.push_back(*tensor++);
    auto entry = std::make_shared<Residents::Entry>(std::move(claim_), std::move(stored));
    residents_.add(*rows_.weight, entry, is_outsize);
    return entry;
  }

  /// Does all that now, for an op that is waiting.
  Residents::Held read(Readers& readers, bool is_outsize = false) {
    std::vector<ReadRequest> requests;
    add_requests(requests);
    std::vector<Lease> none;
    std::vector<at::Tensor> tensors;
    rows_.weight->tally->stall([&] {
      tensors = Filler(requests, readers, none).fill({});
      return true;
    });
    rows_.weight->tally->bytes_read += rows_.bytes();
    auto tensor = tensors.cbegin();
    return finish(tensor, is_outsize);
  }

 private:
  WeightRows rows_;
  Residents& residents_;
  Residents::Claim claim_;
  std::vector<LazyTensor> sources_;
};

/// Keeps a copy of rows that are on their weight's device, and ready on its current stream.
inline void keep_copy(const StreamedWeight& weight, const StoredRows& stored, Residents& residents,
                      Residents::Claim claim) {
  const Unintercepted plain;
  const c10::Device device = residents.device();
  const auto entry =
      std::make_shared<Residents::Entry>(std::move(claim), StoredRows{stored.rows, {}});
  if (!device.is_cpu()) entry->streams.push_back(current_stream(device));
  for (const at::Tensor& part : stored.parts) {
    const auto bytes = static_cast<std::int64_t>(part.nbytes());
    c10::Storage memory = entry->claim.take_memory(bytes);
    if (!memory)
      memory = device.is_cpu() ? allocate_ram(bytes, /*pinned=*/device != weight.device)
                               : allocate(device, bytes);
    entry->stored.parts.push_back(view_of(memory, part.scalar_type(), part.sizes()).copy_(part));
  }
  if (!device.is_cpu()) entry->filled.emplace(current_stream(device));
  residents.add(weight, entry);
}

/// Notes that `share` of these rows had to be fetched, and lets them stay where they deserve to.
/// `in_window` has them all, or is null. `came_from_ram` says that they are resident there.
inline void consider_keeping(Pool& pool, PoolDevice& place, const WeightRows& rows, double share,
                             const StoredRows* in_window, bool came_from_ram) {
  const auto offer_to = [&](Residents& residents) {
    std::optional<Residents::Claim> claim =
        residents.note_read(rows, share, /*reuses_memory=*/in_window != nullptr);
    if (!claim) return false;
    if (in_window != nullptr) {
      keep_copy(*rows.weight, *in_window, residents, std::move(*claim));
    } else {
      Arrival(rows, residents, std::move(*claim)).read(pool.readers());
    }
    return true;
  };
  try {
    if (!rows.weight->follows_use || offer_to(place.residents)) return;
    if (rows.weight->may_stay_in_ram && !came_from_ram) offer_to(*place.ram);
  } catch (const Error&) {
    // The op has what it needs. A fault that lasts is reported by the op that it stops.
    return;
  }
}

/// The same for rows that an op has just got from the window.
inline void note_window_use(Pool& pool, PoolDevice& place, const Window::Reservation& reservation,
                            const StoredRows& stored) {
  const WeightRows& rows = reservation.slot->rows();
  if (!rows.weight->follows_use) return;
  const bool can_stay = rows.can_stay();
  const WeightRows kept = can_stay ? rows : rows.enclosing();
  if (!reservation.is_first_use) return place.residents.note_free_use(kept);
  consider_keeping(pool, place, kept, rows.share_of(kept), can_stay ? &stored : nullptr,
                   reservation.slot->source != nullptr);
}

}  // namespace bigtorch::detail
