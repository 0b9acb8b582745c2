#pragma once

// What the plain decoder of ScaledRows and their vector loops share.

#include <algorithm>

#include "kernels/buffer.h"
#include "kernels/tiles.h"

namespace bigtorch::detail::kernels {

/// Whether the codes are integers with half their range added.
[[nodiscard]] bool are_integers(const ScaledRows& rows);

/// The groups were checked when the file was opened, but a source may change after that.
[[nodiscard]] inline std::uint32_t group_of_column(const ScaledRows& rows, std::int64_t column) {
  return std::min<std::uint32_t>(rows.groups[column], rows.group_count - 1);
}

/// Converts fp16 numbers with the CPU's own instruction, if it has one.
void widen_halves(const std::uint16_t* halves, std::int64_t count, float* out);

/// One thread's copy of the scales and zeros of up to `most_rows` neighbouring rows, as floats.
class RowScales {
 public:
  explicit RowScales(const ScaledRows& rows, std::int64_t most_rows = 1)
      : rows_(rows),
        first_row_(rows.blocks.row_of(rows.first)),
        are_integers_(are_integers(rows)),
        // A loop may read one more vector.
        scales_(most_rows * rows.group_count + 8),
        zeros_(most_rows * rows.group_count + 8) {}

  [[nodiscard]] const float* scales() const { return scales_.data(); }
  [[nodiscard]] const float* zeros() const { return zeros_.data(); }

  /// Reads all the groups of the rows from `first` to `last`.
  BIGTORCH_ANYWHERE void read_rows(std::int64_t first, std::int64_t last) {
    read(first, 0, start_of(last) - start_of(first) + rows_.group_count);
  }

  /// Where the groups of one of those rows are in scales() and zeros().
  [[nodiscard]] std::int64_t place_of(std::int64_t row) const { return start_of(row) - start_; }

  /// Reads a row's groups from `begin` to `end`. It is inlined and has no branches in its loops, so
  /// the compiler uses the vectors of its caller's instruction set.
  BIGTORCH_ANYWHERE void read(std::int64_t row, std::int64_t begin, std::int64_t end) {
    const std::int64_t start = start_ = start_of(row);
    const auto* halves = static_cast<const std::uint16_t*>(rows_.scales) + start;
    const auto* bytes = static_cast<const std::uint8_t*>(rows_.scales) + start;
    float* __restrict scales = scales_.data();
    if (rows_.scale_type == ScaleType::kFloat) {
      for (std::int64_t i = begin; i < end; ++i)
        scales[i] = static_cast<const float*>(rows_.scales)[start + i];
    } else if (rows_.scale_type == ScaleType::kHalf) {
      widen_halves(halves + begin, end - begin, scales + begin);
    } else if (rows_.scale_type == ScaleType::kBFloat16) {
      for (std::int64_t i = begin; i < end; ++i)
        scales[i] = float_from_bits(std::uint32_t{halves[i]} << 16);
    } else {
      // 2^-127 is subnormal.
      for (std::int64_t i = begin; i < end; ++i)
        scales[i] = float_from_bits(std::max(bytes[i] << 23, 1 << 22));
    }
    if (rows_.zeros == nullptr) return;
    const std::uint8_t* codes = rows_.zeros + start;
    float* __restrict zeros = zeros_.data();
    if (const int half = 1 << (rows_.bits - 1); are_integers_) {
      for (std::int64_t i = begin; i < end; ++i) zeros[i] = static_cast<float>(codes[i] - half);
    } else {
      for (std::int64_t i = begin; i < end; ++i) zeros[i] = rows_.table[codes[i]];
    }
  }

 private:
  [[nodiscard]] std::int64_t start_of(std::int64_t row) const {
    return (rows_.blocks.row_of(rows_.first + row) - first_row_) * rows_.group_count;
  }

  const ScaledRows& rows_;
  std::int64_t first_row_;
  /// Where the groups that were read last start, among those of all the rows.
  std::int64_t start_ = 0;
  bool are_integers_;
  Buffer<float> scales_;
  Buffer<float> zeros_;
};

/// The vector loops take this many codes at a time.
inline constexpr int kStep = 32;

/// The length of a row, rounded up to whole steps.
[[nodiscard]] inline std::int64_t padded_length(const ScaledRows& rows) {
  return (rows.length + kStep - 1) / kStep * kStep;
}

/// The vector loops for one kind of rows. Either may be null.
struct ScaledLoops {
  /// As in cpu.h, with a pass over the codes for each row of the input. Those rows have zeros up to
  /// the padded length, and there are at most `most_inputs` of them.
  bool (*multiply)(const ScaledRows& rows, const float* input, std::int64_t input_rows, float* out,
                   ParallelFor parallel) = nullptr;
  std::int64_t most_inputs = 0;
  /// Its values are close enough for a product, but are not the exact ones.
  DecodeColumns (*make_decoder)(const ScaledRows& rows) = nullptr;
};

[[nodiscard]] ScaledLoops scaled_loops(const ScaledRows& rows);

}  // namespace bigtorch::detail::kernels
