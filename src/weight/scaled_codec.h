#pragma once

// The codec of every quantisation scheme that keeps its scales apart from its codes. A value is
//
//   (table[code] - table[zero of its block]) × scale of its block × factor
//
// computed in fp32. formats/composite/schemes.cpp describes each scheme in these terms.

#include <optional>
#include <string>
#include <vector>

#include "bigtorch/checkpoint/lazy_tensor.h"
#include "kernels/rows.h"

namespace bigtorch::detail {

using kernels::ScaleBlocks;

struct ScaledLayout {
  /// As in Codec::format.
  std::string format{};
  Shape sizes{};
  /// The number that each code stands for. Its size is a power of two, which gives a code's bits.
  std::vector<float> table{};
  ScaleBlocks blocks{};
  float factor = 1;
  /// Otherwise a row's codes are a stream of bits, the lowest first.
  bool high_nibble_first = false;
  /// As in StoredWeight.
  bool is_transposed = false;
};

struct ScaledWeight {
  ScaledLayout layout;
  /// A matrix of any dtype, with one row for each row of the weight.
  LazyTensor codes;
  /// One for each block: fp32, fp16 or bf16, or a byte e that stands for 2^(e - 127).
  LazyTensor scales;
  /// One code for each block, in a byte. Without them, nothing is subtracted.
  std::optional<LazyTensor> zeros{};
  /// If the columns of a block are not neighbours, one row of int32 with each column's block.
  std::optional<LazyTensor> groups{};
};

/// The values as an fp32 tensor. See Note [Packed tensors].
[[nodiscard]] LazyTensor decoded(const ScaledWeight& weight, const std::string& name);

/// The first `count` codes of each row of a matrix, as int32, on any device.
[[nodiscard]] at::Tensor unpack_codes(const at::Tensor& matrix, int bits, std::int64_t count,
                                      bool high_nibble_first = false);

[[nodiscard]] constexpr std::int64_t divide_up(std::int64_t value, std::int64_t unit) {
  return (value + unit - 1) / unit;
}

}  // namespace bigtorch::detail
