#pragma once

#include <cstring>
#include <memory>
#include <string>

#include "bigtorch/detail/io/chunk.h"
#include "bigtorch/detail/weight/cast_codec.h"

namespace bigtorch::detail {

/// Appends the transfers that fill `stored` with its rows of the weight.
inline void add_transfers(const StoredWeight& weight, const StoredRows& stored,
                          std::vector<Transfer>& transfers) {
  for (std::size_t i = 0; i < weight.parts.size(); ++i)
    transfers.push_back(
        {weight.parts[i].rows(weight.rows_needed(i, stored.rows)), stored.parts[i]});
}

/// Unfilled CPU tensors for some rows of the weight.
[[nodiscard]] inline StoredRows allocate_rows(const StoredWeight& weight, RowRange rows) {
  StoredRows stored{rows, {}};
  for (std::size_t i = 0; i < weight.parts.size(); ++i) {
    const Part& part = weight.parts[i];
    stored.parts.push_back(at::empty(part.sizes(weight.rows_needed(i, rows)), part.dtype));
  }
  return stored;
}

/// The values of a weight that has a codec, as the bytes of a file that exists nowhere. Whatever
/// reads a LazyTensor, such as a rule or a save, thus gets values and needs to know no codec.
class DecodedSource final : public ByteSource {
 public:
  DecodedSource(StoredWeight weight, std::string name)
      : weight_(with_short_rows(std::move(weight))), name_(std::move(name)) {}

  [[nodiscard]] const StoredWeight& weight() const { return weight_; }
  [[nodiscard]] const std::string& name() const override { return name_; }
  [[nodiscard]] std::int64_t size() const override {
    return byte_size(weight_.sizes, weight_.dtype);
  }

  void read(std::int64_t offset, std::span<std::byte> out) const override {
    if (out.empty()) return;
    const c10::InferenceMode no_autograd;
    const Unintercepted plain;
    const std::int64_t row_bytes = weight_.row_bytes();
    // A row may be larger as it is stored, as it is before it is quantised.
    const std::int64_t larger =
        weight_.is_packed() ? row_bytes : std::max(row_bytes, weight_.bytes({0, 1}));
    const std::int64_t step = std::max<std::int64_t>(kStepBytes / larger, 1);
    const std::int64_t end = round_up(offset + std::ssize(out), row_bytes) / row_bytes;
    // Packed rows are small, and some are costly to find in their file, so more are read at once.
    const std::int64_t batch =
        weight_.is_packed() ? step * (256 * kKiB / weight_.bytes({0, std::min(step, end)}) + 1)
                            : step;
    for (std::int64_t first = offset / row_bytes; first < end; first += batch) {
      const StoredRows stored = read_rows({first, std::min(first + batch, end)});
      for (std::int64_t row = first; row < stored.rows.end; row += step) {
        const RowRange rows{row, std::min(row + step, end)};
        const at::Tensor values = at::empty({rows.size(), weight_.row_length}, weight_.dtype);
        weight_.codec->decode(batch == step ? stored : weight_.codec->narrow(stored, rows), values);
        const auto bytes =
            bytes_of(values.storage()).subspan(std::max<std::int64_t>(offset - row * row_bytes, 0));
        const std::size_t count = std::min(bytes.size(), out.size());
        std::memcpy(out.data(), bytes.data(), count);
        out = out.subspan(count);
      }
    }
  }

 private:
  /// So few values at a time that the temporary memory of all readers stays small.
  static constexpr std::int64_t kStepBytes = 120 * kKiB;

  [[nodiscard]] StoredRows read_rows(RowRange rows) const {
    StoredRows stored = allocate_rows(weight_, rows);
    std::vector<Transfer> transfers;
    add_transfers(weight_, stored, transfers);
    for (const Transfer& transfer : transfers) transfer_now(transfer, name_);
    return stored;
  }

  StoredWeight weight_;
  std::string name_;
};

/// The values of a weight, as a part without a codec. `name` is what errors call it.
[[nodiscard]] inline Part values_of(const StoredWeight& weight, const std::string& name) {
  if (!weight.codec) return weight.parts[0];
  const auto source = std::make_shared<DecodedSource>(weight, name);
  return {{weight.dtype, {.file = source, .sizes = weight.sizes, .strides = weight.strides()}},
          weight.dtype};
}

/// The part's values, cast to `dtype`. Casts never merge, since each may round.
[[nodiscard]] inline Part cast_part(const Part& part, at::ScalarType dtype,
                                    const std::string& name) {
  if (part.dtype == part.source.scalar_type()) return {part.source, dtype};
  return values_of(cast_at_use(StoredWeight::plain(part.source, part.dtype), dtype, name), name);
}

}  // namespace bigtorch::detail
