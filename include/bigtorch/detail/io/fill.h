#pragma once

// Reads many tensors into memory that the library owns.

#include <map>
#include <vector>

#include "bigtorch/detail/io/copier.h"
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
  /// It may outlive the others, so it must not hold a slab of theirs.
  bool alone = false;

  [[nodiscard]] std::int64_t bytes() const { return byte_size(source->sizes(), dtype); }
};

[[nodiscard]] inline bool can_map(const LazyTensor& source, at::ScalarType dtype) {
  return is_usable_as_stored(source, dtype) &&
         dynamic_cast<const File*>(source.verbatim()->file.get()) != nullptr;
}

class Filler {
 public:
  Filler(const std::vector<ReadRequest>& orders, std::int64_t staging_bytes)
      : orders_(orders), tensors_(orders.size()), copier_(staging_bytes) {}

  /// One tensor for each order. On any failure all are freed.
  [[nodiscard]] std::vector<at::Tensor> fill(const Progress& progress) && {
    const Unintercepted plain;
    std::vector<Copier::Ticket> jobs(orders_.size());
    std::int64_t total = 0;
    for (const ReadRequest& order : orders_) total += order.bytes();
    report_progress(progress, 0, total);
    const std::vector<Run> runs = find_runs(joinable());
    std::vector<const Run*> run_of(orders_.size());
    for (const Run& run : runs) {
      for (const std::size_t i : run.members) run_of[i] = &run;
    }
    for (std::size_t i = 0; i < orders_.size(); ++i) {
      if (tensors_[i].defined()) continue;
      jobs[i] = run_of[i] != nullptr ? start(*run_of[i]) : start(i);
    }
    std::int64_t done = 0;
    for (std::size_t i = 0; i < orders_.size(); ++i) {
      if (jobs[i]) copier_.wait(jobs[i]);
      report_progress(progress, done += orders_[i].bytes(), total);
    }
    return tensors_;
  }

 private:
  static constexpr std::int64_t kSlabBytes = 1024 * kMiB;

  struct Slab {
    std::shared_ptr<at::Tensor> memory;
    std::int64_t used = 0;
  };

  [[nodiscard]] std::vector<const LazyTensor*> joinable() const {
    std::vector<const LazyTensor*> sources;
    sources.reserve(orders_.size());
    for (const ReadRequest& order : orders_) {
      const bool plain = order.device.is_cpu() && !order.pinned && !order.mapped;
      sources.push_back(plain && can_join_run(*order.source, order.dtype) ? order.source : nullptr);
    }
    return sources;
  }

  [[nodiscard]] Copier::Ticket start(const Run& run) {
    const LazyTensor bytes = run.bytes();
    const at::Tensor memory = allocate_for(bytes, at::kByte);
    for (const std::size_t i : run.members) tensors_[i] = run.part(memory, *orders_[i].source);
    return copier_.start(*orders_[run.members[0]].name, bytes, memory);
  }

  [[nodiscard]] Copier::Ticket start(std::size_t index) {
    const ReadRequest& order = orders_[index];
    tensors_[index] = allocate(index);
    return order.mapped ? nullptr : copier_.start(*order.name, *order.source, tensors_[index]);
  }

  [[nodiscard]] at::Tensor allocate(std::size_t index) {
    const ReadRequest& order = orders_[index];
    if (order.mapped) return map(order);
    if (order.device.is_cpu()) return allocate_for(*order.source, order.dtype, order.pinned);
    Slab own;
    Slab& slab = order.alone ? own : slabs_[order.device];
    if (!slab.memory || slab.used + padded(order) > slab.memory->numel()) {
      slab = {std::make_shared<at::Tensor>(
          allocate_on(order.device, order.alone ? padded(order) : next_slab_bytes(index)))};
      copier_.follow_current_stream(order.device);
    }
    auto* data = static_cast<std::byte*>(slab.memory->data_ptr()) + slab.used;
    slab.used += padded(order);
    return tensor_at(data, order.source->sizes(), order.dtype, order.device,
                     std::make_shared<Owned>(slab.memory));
  }

  [[nodiscard]] static std::int64_t padded(const ReadRequest& order) {
    return round_up(order.bytes(), alignment(/*on_accelerator=*/true));
  }

  /// Just enough for the next few tensors of one device.
  [[nodiscard]] std::int64_t next_slab_bytes(std::size_t first) const {
    std::int64_t bytes = 0;
    for (std::size_t i = first; i < orders_.size() && bytes < kSlabBytes; ++i) {
      if (orders_[i].device == orders_[first].device && !orders_[i].alone)
        bytes += padded(orders_[i]);
    }
    return bytes;
  }

  [[nodiscard]] at::Tensor map(const ReadRequest& order) {
    const Piece& piece = *order.source->verbatim();
    auto& mapping = mappings_[piece.file.get()];
    if (!mapping) mapping = dynamic_cast<const File&>(*piece.file).map();
    return tensor_at(mapping.get() + piece.offset, order.source->sizes(), order.dtype, c10::kCPU,
                     std::make_shared<Owned>(mapping));
  }

  const std::vector<ReadRequest>& orders_;
  std::unordered_map<c10::Device, Slab> slabs_;
  std::map<const ByteSource*, std::shared_ptr<std::byte>> mappings_;
  std::vector<at::Tensor> tensors_;
  /// Last, so that it stops before the memory goes.
  Copier copier_;
};

}  // namespace bigtorch::detail
