// Decoding and products for codes of any width that stand for any numbers, such as fp8 and NF4.

#include "kernels/scaled.h"

#include <array>
#include <cstring>

#include "kernels/magnitude.h"

namespace bigtorch::detail::kernels {
namespace {

/// One thread's way to decode any rows exactly. It is a DecodeColumns.
class RowDecoder {
 public:
  explicit RowDecoder(const ScaledRows& rows) : rows_(rows), own_(rows) {
    for (int byte = 0; rows.bits == 4 && byte < 256; ++byte) {
      pairs_[byte] = {rows.table[byte & 15], rows.table[byte >> 4]};
      if (rows.high_nibble_first) std::swap(pairs_[byte][0], pairs_[byte][1]);
    }
  }

  void operator()(std::int64_t row, std::int64_t begin, std::int64_t end, float* out) {
    look_up(rows_.data + row * rows_.row_bytes + begin * rows_.bits / 8, end - begin, out);
    const float factor = rows_.factor;
    if (rows_.groups != nullptr) {
      own_.read(row, 0, rows_.group_count);
      for (std::int64_t i = begin; i < end; ++i, ++out) {
        const std::uint32_t group = group_of_column(rows_, i);
        *out = (*out - own_.zeros()[group]) * own_.scales()[group] * factor;
      }
      return;
    }
    const std::int64_t size = rows_.blocks.columns;
    own_.read(row, begin / size, (end - 1) / size + 1);
    for (std::int64_t group = begin / size; group * size < end; ++group) {
      const float zero = own_.zeros()[group];
      const float scale = own_.scales()[group];
      const std::int64_t last = std::min((group + 1) * size, end) - begin;
      for (std::int64_t i = std::max<std::int64_t>(group * size - begin, 0); i < last; ++i)
        out[i] = (out[i] - zero) * scale * factor;
    }
  }

 private:
  void look_up(const std::uint8_t* codes, std::int64_t length, float* out) const {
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
  RowScales own_;
  /// The two numbers that a byte of 4-bit codes stands for.
  std::array<std::array<float, 2>, 256> pairs_{};
};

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

/// Returns false unless the input's rows are few and their values moderate.
bool multiply_in_passes(const ScaledLoops& loops, const ScaledRows& rows, const float* input,
                        std::int64_t input_rows, float* out, ParallelFor parallel) {
  if (loops.multiply == nullptr || input_rows > loops.most_inputs) return false;
  const std::int64_t length = padded_length(rows);
  Buffer<float> padded(input_rows * length);
  for (std::int64_t row = 0; row < input_rows; ++row)
    std::copy_n(input + row * rows.length, rows.length, padded.data() + row * length);
  // A sum may be 2^30 times its result until the codes' unit is applied, and must not overflow.
  return largest_magnitude(input, input_rows * rows.length) < 0x1p64F &&
         loops.multiply(rows, padded.data(), input_rows, out, parallel);
}

}  // namespace

bool are_integers(const ScaledRows& rows) {
  const int half = 1 << (rows.bits - 1);
  for (int code = 0; code < 2 * half; ++code) {
    if (rows.table[code] != static_cast<float>(code - half)) return false;
  }
  return true;
}

void decode(const ScaledRows& rows, float* out, ParallelFor parallel) {
  parallel(rows.count, rows_for_thread(rows.length), [&](std::int64_t begin, std::int64_t end) {
    RowDecoder decoder(rows);
    for (std::int64_t row = begin; row < end; ++row)
      decoder(row, 0, rows.length, out + row * rows.length);
  });
}

bool multiply(const ScaledRows& rows, const float* input, std::int64_t input_rows, float* out,
              ParallelFor parallel) {
  const ScaledLoops loops = scaled_loops(rows);
  if (multiply_in_passes(loops, rows, input, input_rows, out, parallel)) return true;
  const auto make_decoder = [&] {
    return loops.make_decoder != nullptr ? loops.make_decoder(rows) : RowDecoder(rows);
  };
  return multiply(FloatRows{FloatType::kFloat, rows.data, rows.count, rows.length, rows.row_bytes,
                            make_decoder},
                  input, input_rows, out, parallel);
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
