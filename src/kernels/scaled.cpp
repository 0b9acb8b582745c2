// Decoding and products for codes of any width that stand for any numbers, such as fp8 and NF4.

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "kernels/cpu.h"
#include "kernels/fused.h"

namespace bigtorch::detail::kernels {
namespace {

/// One thread's way to decode rows.
class RowDecoder {
 public:
  explicit RowDecoder(const ScaledRows& rows)
      : rows_(rows), scales_(rows.group_count), zeros_(rows.group_count) {
    for (int byte = 0; rows.bits == 4 && byte < 256; ++byte) {
      pairs_[byte] = {rows.table[byte & 15], rows.table[byte >> 4]};
      if (rows.high_nibble_first) std::swap(pairs_[byte][0], pairs_[byte][1]);
    }
  }

  void decode(std::int64_t row, float* out) {
    look_up(rows_.data + row * rows_.row_bytes, out);
    rows_.read_scales(row, scales_.data(), zeros_.data());
    const std::int64_t length = rows_.length;
    const float factor = rows_.factor;
    if (rows_.groups != nullptr) {
      // The groups were checked when the file was opened, but a source may change after that.
      const auto last = static_cast<std::uint32_t>(rows_.group_count - 1);
      for (std::int64_t i = 0; i < length; ++i) {
        const std::uint32_t group = std::min(static_cast<std::uint32_t>(rows_.groups[i]), last);
        out[i] = (out[i] - zeros_[group]) * scales_[group] * factor;
      }
      return;
    }
    for (std::int64_t group = 0; group < rows_.group_count; ++group) {
      const float zero = zeros_[group];
      const float scale = scales_[group];
      const std::int64_t end = std::min((group + 1) * rows_.group_size, length);
      for (std::int64_t i = group * rows_.group_size; i < end; ++i)
        out[i] = (out[i] - zero) * scale * factor;
    }
  }

 private:
  void look_up(const std::uint8_t* codes, float* out) const {
    const std::int64_t length = rows_.length;
    const int bits = rows_.bits;
    const float* table = rows_.table;
    if (bits == 8) {
      for (std::int64_t i = 0; i < length; ++i) out[i] = table[codes[i]];
    } else if (bits == 4) {
      for (std::int64_t i = 0; i < length / 2; ++i)
        std::memcpy(out + 2 * i, pairs_[codes[i]].data(), 2 * sizeof(float));
      if (length % 2 == 1) out[length - 1] = pairs_[codes[length / 2]][0];
    } else {
      for (std::int64_t i = 0, bit = 0; i < length; ++i, bit += bits) {
        const int both = codes[bit / 8] | codes[(bit + bits - 1) / 8] << 8;
        out[i] = table[both >> bit % 8 & ((1 << bits) - 1)];
      }
    }
  }

  const ScaledRows& rows_;
  std::vector<float> scales_;
  std::vector<float> zeros_;
  /// The two numbers that a byte of 4-bit codes stands for.
  std::array<std::array<float, 2>, 256> pairs_{};
};

/// The compiler keeps the separate sums in vector registers.
float dot_floats(const float* a, const float* b, std::int64_t length) {
  constexpr int kSums = 16;
  std::array<float, kSums> sums{};
  std::int64_t i = 0;
  for (; i + kSums <= length; i += kSums) {
    for (int lane = 0; lane < kSums; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  float total = 0;
  for (; i < length; ++i) total += a[i] * b[i];
  for (const float sum : sums) total += sum;
  return total;
}

std::int64_t rows_for_thread(const ScaledRows& rows) { return 65536 / rows.length + 1; }

/// Exchanges the upper right and the lower left of each square of 2 × kHalf nibbles.
template <int kHalf>
void exchange_corners(std::array<std::uint32_t, 8>& words, std::uint32_t left) {
  for (int i = 0; i < 8; ++i) {
    if ((i & kHalf) != 0) continue;
    const std::uint32_t differing = (words[i] >> 4 * kHalf ^ words[i + kHalf]) & left;
    words[i] ^= differing << 4 * kHalf;
    words[i + kHalf] ^= differing;
  }
}

}  // namespace

void decode(const ScaledRows& rows, float* out, ParallelFor parallel) {
  parallel(rows.count, rows_for_thread(rows), [&](std::int64_t begin, std::int64_t end) {
    RowDecoder decoder(rows);
    for (std::int64_t row = begin; row < end; ++row) decoder.decode(row, out + row * rows.length);
  });
}

bool multiply(const ScaledRows& rows, const float* input, std::int64_t input_rows, float* out,
              ParallelFor parallel) {
  constexpr std::int64_t kFewRows = 16;
  if (input_rows > kFewRows) return false;
  if (multiply_fused(rows, input, input_rows, out, parallel)) return true;
  parallel(rows.count, rows_for_thread(rows), [&](std::int64_t begin, std::int64_t end) {
    RowDecoder decoder(rows);
    std::vector<float> values(rows.length);
    for (std::int64_t row = begin; row < end; ++row) {
      decoder.decode(row, values.data());
      for (std::int64_t i = 0; i < input_rows; ++i)
        out[i * rows.count + row] = dot_floats(values.data(), input + i * rows.length, rows.length);
    }
  });
  return true;
}

void transpose_awq(const std::uint32_t* words, std::int64_t rows, std::int64_t columns,
                   std::uint32_t* out) {
  for (std::int64_t row = 0; row < rows; row += 8) {
    for (std::int64_t column = 0; column < columns; ++column) {
      std::array<std::uint32_t, 8> square{};
      for (int i = 0; i < 8; ++i) square[i] = words[(row + i) * columns + column];
      exchange_corners<4>(square, 0x0000FFFF);
      exchange_corners<2>(square, 0x00FF00FF);
      exchange_corners<1>(square, 0x0F0F0F0F);
      for (std::int64_t i = 0; i < 8; ++i)
        out[((8 * column + i % 4 * 2 + i / 4) * rows + row) / 8] = square[i];
    }
  }
}

}  // namespace bigtorch::detail::kernels
