#pragma once

// Streams tensors into files, in bounded memory.

#include <deque>
#include <string>
#include <vector>

#include "bigtorch/detail/io/alignment.h"
#include "bigtorch/detail/io/readers.h"
#include "bigtorch/detail/weight/pending.h"
#include "bigtorch/progress.h"

namespace bigtorch::detail {

/// A tensor to write.
struct Outgoing {
  std::string name;
  Part values;

  [[nodiscard]] at::ScalarType dtype() const { return values.dtype; }
  [[nodiscard]] at::IntArrayRef sizes() const { return values.source.sizes(); }
  [[nodiscard]] std::int64_t bytes() const { return values.bytes(); }
};

[[nodiscard]] inline Outgoing outgoing(const std::string& name, const at::Tensor& tensor) {
  const StoredPtr stored = present_weight(tensor).stored;
  if (!stored) fail("'", name, "' has no data: it is on the meta device");
  return {name, values_of(*stored, name)};
}

class TensorWriter {
 public:
  /// It holds at most two slabs of `slab_bytes` for each reader.
  explicit TensorWriter(Progress progress = {}, std::int64_t total = 0,
                        std::int64_t slab_bytes = kChunkBytes)
      : progress_(std::move(progress)), total_(total), slab_bytes_(slab_bytes) {}

  void append(OutputFile& file, const std::vector<Outgoing>& tensors) {
    for (const auto& tensor : tensors) {
      for_each_slab(tensor.sizes(), tensor.dtype(), std::max(slab_bytes_, 64 * kKiB),
                    [&](const auto& cut) {
                      if (ahead_.size() == kReaders) write_first(file);
                      ahead_.push_back(begin_slab(tensor, cut(tensor.values.source)));
                    });
    }
    while (!ahead_.empty()) write_first(file);
  }

 private:
  struct Slab {
    at::Tensor data;
    Readers::Ticket filling;
  };

  Slab begin_slab(const Outgoing& tensor, const LazyTensor& part) {
    const at::ScalarType dtype = tensor.dtype();
    const at::Tensor memory = part.in_memory();
    if (memory.defined() && memory.is_cpu() && memory.is_contiguous() &&
        memory.scalar_type() == dtype) {
      return {memory, nullptr};
    }
    const at::Tensor data = allocate_for(part, dtype);
    return {data, readers_.start(tensor.name, {{part, data}}, {})};
  }

  void write_first(OutputFile& file) {
    const Slab& slab = ahead_.front();
    if (slab.filling) readers_.wait(slab.filling);
    const at::Tensor& data = slab.data;
    file.append({static_cast<const std::byte*>(data.const_data_ptr()), data.nbytes()});
    done_ += static_cast<std::int64_t>(data.nbytes());
    ahead_.pop_front();
    report_progress(progress_, done_, total_);
  }

  Progress progress_;
  std::int64_t total_;
  std::int64_t slab_bytes_;
  std::int64_t done_ = 0;
  std::deque<Slab> ahead_;
  Readers readers_{std::make_shared<Ledger>(), slab_bytes_};
};

}  // namespace bigtorch::detail
