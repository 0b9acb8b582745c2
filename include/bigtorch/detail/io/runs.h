#pragma once

// Tensors that follow each other in a file are read as one run: few large reads into huge pages,
// instead of many small ones that each have a ragged first and last page.

#include <algorithm>
#include <functional>
#include <vector>

#include "bigtorch/detail/io/alignment.h"

namespace bigtorch::detail {

/// Stands behind one tensor of a run, and gives its pages back without waiting for the others.
struct PartOfRun : SubStorage {
  ~PartOfRun() override { discard_pages(bytes); }
  std::span<std::byte> bytes;
};

struct Run {
  const Piece* first;
  std::int64_t end;
  /// Positions in the list that the run was found in.
  std::vector<std::size_t> members;

  [[nodiscard]] LazyTensor bytes() const {
    return {at::kByte,
            {.file = first->file, .offset = first->offset, .sizes = {end - first->offset}}};
  }

  /// A member's tensor, within the tensor that holds bytes().
  [[nodiscard]] at::Tensor part(const at::Tensor& memory, const LazyTensor& member) const {
    const auto backing = std::make_shared<PartOfRun>();
    const c10::Storage storage = sub_storage(
        memory.storage(), member.verbatim()->offset - first->offset, member.nbytes(), backing);
    backing->bytes = bytes_of(storage);
    return view_of(storage, member.scalar_type(), member.sizes());
  }
};

/// A smaller tensor has too few pages of its own to give back.
[[nodiscard]] inline bool can_join_run(const LazyTensor& source, at::ScalarType dtype) {
  return source.nbytes() >= 8 * kPage && is_usable_as_stored(source, dtype);
}

/// The runs among `sources`, each of which is null or can join one. Aligning a run aligns all its
/// members.
[[nodiscard]] inline std::vector<Run> find_runs(const std::vector<const LazyTensor*>& sources) {
  constexpr std::int64_t kLongest = 64 * kMiB;
  std::vector<std::tuple<const ByteSource*, std::int64_t, std::size_t>> places;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (sources[i] != nullptr)
      places.emplace_back(sources[i]->verbatim()->file.get(), sources[i]->verbatim()->offset, i);
  }
  std::sort(places.begin(), places.end());

  std::vector<Run> runs;
  for (const auto& [file, offset, index] : places) {
    const std::int64_t end = offset + sources[index]->nbytes();
    // A gap is kept too, so it may be no larger than the padding that it saves.
    const bool follows =
        !runs.empty() && runs.back().first->file.get() == file && offset >= runs.back().end &&
        offset - runs.back().end <= kPage && end - runs.back().first->offset <= kLongest &&
        (offset - runs.back().first->offset) % alignment(/*on_accelerator=*/false) == 0;
    if (!follows) runs.push_back({sources[index]->verbatim(), 0, {}});
    runs.back().end = end;
    runs.back().members.push_back(index);
  }
  std::erase_if(runs, [](const Run& run) {
    return run.members.size() < 2 || run.end - run.first->offset < kDirectReadBytes;
  });
  return runs;
}

}  // namespace bigtorch::detail
