#pragma once

// Reads many tensors into new memory.

#include <map>
#include <vector>

#include "bigtorch/detail/io/readers.h"
#include "bigtorch/detail/io/runs.h"
#include "bigtorch/progress.h"

namespace bigtorch::detail {

struct ReadRequest {
  const std::string* name;
  const LazyTensor* source;
  at::ScalarType dtype;
  c10::Device device;
  bool pinned = false;
  /// Use the file's own pages. Only if can_map.
  bool mapped = false;
  /// On an accelerator, share one allocation with others, which is then freed with the last.
  bool in_slab = false;
  /// The caller has leased its memory already.
  bool is_leased = false;

  [[nodiscard]] std::int64_t bytes() const { return byte_size(source->sizes(), dtype); }
};

[[nodiscard]] inline bool can_map(const LazyTensor& source, at::ScalarType dtype) {
  return is_usable_as_stored(source, dtype) &&
         dynamic_cast<const File*>(source.verbatim()->file.get()) != nullptr;
}

class Filler {
 public:
  /// The lease for each allocation is added to `leases`.
  Filler(const std::vector<ReadRequest>& requests, Readers& readers, std::vector<Lease>& leases)
      : requests_(requests),
        readers_(readers),
        leases_(leases),
        tensors_(requests.size()),
        jobs_(requests.size()) {}

  ~Filler() {
    std::erase(jobs_, nullptr);
    readers_.abandon(jobs_);
  }
  Filler(const Filler&) = delete;
  Filler& operator=(const Filler&) = delete;

  /// One tensor for each request. They are whole on every stream once the filler is gone.
  [[nodiscard]] std::vector<at::Tensor> fill(const Progress& progress) && {
    std::int64_t total = 0;
    for (const ReadRequest& request : requests_) total += request.bytes();
    report_progress(progress, 0, total);
    start_all();
    std::int64_t done = 0;
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      if (jobs_[i]) readers_.wait(jobs_[i]);
      report_progress(progress, done += requests_[i].bytes(), total);
    }
    return std::move(tensors_);
  }

 private:
  static constexpr std::int64_t kSlabBytes = 1024 * kMiB;

  struct Slab {
    c10::Storage memory;
    std::int64_t used = 0;
  };

  /// The progress callback is the user's code and may run a model, so it stays outside this.
  void start_all() {
    const Unintercepted plain;
    const std::vector<Run> runs = find_runs(joinable());
    std::vector<const Run*> run_of(requests_.size());
    for (const Run& run : runs) {
      for (const std::size_t i : run.members) run_of[i] = &run;
    }
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      if (!tensors_[i].defined()) jobs_[i] = run_of[i] != nullptr ? start(*run_of[i]) : start(i);
    }
  }

  void lease(const ReadRequest& request, std::int64_t bytes) {
    if (!request.is_leased) leases_.push_back(readers_.ledger().lease(request.device, bytes));
  }

  [[nodiscard]] std::vector<const LazyTensor*> joinable() const {
    std::vector<const LazyTensor*> sources;
    sources.reserve(requests_.size());
    for (const ReadRequest& request : requests_) {
      const bool plain = request.device.is_cpu() && !request.pinned && !request.mapped;
      const bool joins = plain && can_join_run(*request.source, request.dtype);
      sources.push_back(joins ? request.source : nullptr);
    }
    return sources;
  }

  [[nodiscard]] Readers::Ticket start(const Run& run) {
    for (const std::size_t i : run.members) lease(requests_[i], requests_[i].bytes());
    const LazyTensor bytes = run.bytes();
    const at::Tensor memory = allocate_for(bytes, at::kByte);
    for (const std::size_t i : run.members) tensors_[i] = run.part(memory, *requests_[i].source);
    return readers_.start(*requests_[run.members[0]].name, {{bytes, memory}}, {});
  }

  [[nodiscard]] Readers::Ticket start(std::size_t index) {
    const ReadRequest& request = requests_[index];
    if (request.mapped) {
      tensors_[index] = map(request);
      return nullptr;
    }
    if (request.device.is_cpu()) {
      lease(request, request.bytes());
      tensors_[index] = allocate_for(*request.source, request.dtype, request.pinned);
    } else {
      tensors_[index] = view_of(on_accelerator(index), request.dtype, request.source->sizes());
    }
    return readers_.start(*request.name, {{*request.source, tensors_[index]}}, {});
  }

  [[nodiscard]] c10::Storage on_accelerator(std::size_t index) {
    const ReadRequest& request = requests_[index];
    const auto take = [&](std::int64_t bytes) {
      lease(request, bytes);
      c10::Storage memory = allocate(request.device, bytes);
      readers_.follow_current_stream(request.device);
      return memory;
    };
    if (!request.in_slab) return take(request.bytes());
    Slab& slab = slabs_[request.device];
    if (!slab.memory || slab.used + padded(request) > size_of(slab.memory))
      slab = {take(next_slab_bytes(index))};
    return sub_storage(slab.memory, std::exchange(slab.used, slab.used + padded(request)),
                       request.bytes());
  }

  [[nodiscard]] static std::int64_t padded(const ReadRequest& request) {
    return round_up(request.bytes(), alignment(/*on_accelerator=*/true));
  }

  /// Just enough for the next few tensors of one device.
  [[nodiscard]] std::int64_t next_slab_bytes(std::size_t first) const {
    std::int64_t bytes = 0;
    for (std::size_t i = first; i < requests_.size() && bytes < kSlabBytes; ++i) {
      if (requests_[i].device == requests_[first].device && requests_[i].in_slab)
        bytes += padded(requests_[i]);
    }
    return bytes;
  }

  [[nodiscard]] at::Tensor map(const ReadRequest& request) {
    const Piece& piece = *request.source->verbatim();
    c10::Storage& mapping = mappings_[piece.file.get()];
    if (!mapping) {
      const auto pages = dynamic_cast<const File&>(*piece.file).map();
      mapping =
          make_storage(pages.get(), piece.file->size(), c10::kCPU, std::make_shared<Owned>(pages));
    }
    return view_of(sub_storage(mapping, piece.offset, request.bytes()), request.dtype,
                   request.source->sizes());
  }

  const std::vector<ReadRequest>& requests_;
  Readers& readers_;
  std::vector<Lease>& leases_;
  std::unordered_map<c10::Device, Slab> slabs_;
  std::map<const ByteSource*, c10::Storage> mappings_;
  std::vector<at::Tensor> tensors_;
  std::vector<Readers::Ticket> jobs_;
};

/// Reads tensors for the caller to own, under no budget.
[[nodiscard]] inline std::vector<at::Tensor> read_tensors(const std::vector<ReadRequest>& requests,
                                                          const Progress& progress = {}) {
  Readers readers;
  std::vector<Lease> leases;
  return Filler(requests, readers, leases).fill(progress);
}

}  // namespace bigtorch::detail
