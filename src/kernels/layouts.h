#pragma once

// Where the block types of GGUF keep their codes and scales. The CPU's vector kernels, the CUDA
// kernels and the plain decoder at the end of this file all follow these descriptions.
//
// A row is a run of *blocks* of 32 or 256 values, and a block is made of *groups* of 32. Every type
// gives a value as `scale * code - offset`, where the code is a small integer, and the scale and
// the offset are shared by a *span* of 16 or 32 neighbours.

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define BIGTORCH_ANYWHERE __host__ __device__ __forceinline__
#else
#define BIGTORCH_ANYWHERE inline __attribute__((always_inline))
#endif

namespace bigtorch::detail::kernels {

inline constexpr int kGroup = 32;

/// How a group's 32 fields are spread over bytes.
enum class Order : std::uint8_t {
  /// Field j is in byte j.
  kByteEach,
  /// Byte j has field j in its low nibble, and field j + 16 in its high one.
  kHalves,
  /// Field j is bit j of a 32-bit word.
  kBitEach,
};

/// Some bits of each code of one group.
struct Field {
  /// The first byte, from the start of the block.
  int at = 0;
  int bits = 0;
  /// The lowest bit within the byte, for Order::kByteEach.
  int shift = 0;
  Order order = Order::kByteEach;
};

/// Sixteen signed bytes that 4-bit codes stand for, the first in the lowest bits of `low`.
struct CodeTable {
  std::uint64_t low = 0;
  std::uint64_t high = 0;
};

/// Reads a little-endian integer at any address. A GPU has no unaligned loads, and would copy byte
/// by byte. But every type except MXFP4 keeps its fields at even addresses, and so can load pairs.
template <class T, bool kIsEven = true>
BIGTORCH_ANYWHERE T load(const std::uint8_t* bytes) {
  T value = 0;
#ifdef __CUDA_ARCH__
  if constexpr (kIsEven) {
    for (unsigned i = 0; i < sizeof value / 2; ++i)
      value |= static_cast<T>(reinterpret_cast<const std::uint16_t*>(bytes)[i]) << 16 * i;
    return value;
  }
#endif
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

BIGTORCH_ANYWHERE constexpr std::uint64_t each_byte(std::uint64_t byte) {
  return byte * 0x0101010101010101;
}

/// Subtracts `amount` from each of eight bytes that are below 128, and gives signed bytes.
BIGTORCH_ANYWHERE constexpr std::uint64_t each_minus(std::uint64_t bytes, int amount) {
  return (bytes + each_byte(128 - amount)) ^ each_byte(128);
}

/// What a layout has unless it says otherwise. A layout also gives kBytes, the size of a block, and
/// low(group), the low bits of the codes.
struct Layout32 {
  static constexpr int kValues = 32;
  static constexpr int kSpan = 32;
  /// The bytes at which the block's fp16 scale and offset lie. Most types have no offset.
  static constexpr int kScaleAt = 0;
  static constexpr int kOffsetAt = -1;
  /// Whether the file's offset is added to the value, and not subtracted.
  static constexpr bool kAddsOffset = false;
  /// Whether the scale is one byte that holds an exponent.
  static constexpr bool kScaleIsExponent = false;
  /// What is subtracted from the stored bits to give the code.
  static constexpr int kZero = 0;
  BIGTORCH_ANYWHERE static constexpr Field high(int /*group*/) { return {}; }
  BIGTORCH_ANYWHERE static constexpr CodeTable table() { return {}; }
};

/// In a block of 256, each span multiplies the block's scale and offset by small integers of its
/// own. scales(block, i) and offsets(block, i) give those of spans 8i to 8i + 7, as signed bytes.
struct Layout256 : Layout32 {
  static constexpr int kValues = 256;
};

struct Q8_0 : Layout32 {
  static constexpr int kBytes = 34;
  BIGTORCH_ANYWHERE static constexpr Field low(int /*group*/) { return {2, 8}; }
};

struct Q4_0 : Layout32 {
  static constexpr int kBytes = 18, kZero = 8;
  BIGTORCH_ANYWHERE static constexpr Field low(int /*group*/) { return {2, 4, 0, Order::kHalves}; }
};

struct Q4_1 : Layout32 {
  static constexpr int kBytes = 20, kOffsetAt = 2;
  static constexpr bool kAddsOffset = true;
  BIGTORCH_ANYWHERE static constexpr Field low(int /*group*/) { return {4, 4, 0, Order::kHalves}; }
};

struct Q5_0 : Layout32 {
  static constexpr int kBytes = 22, kZero = 16;
  BIGTORCH_ANYWHERE static constexpr Field low(int /*group*/) { return {6, 4, 0, Order::kHalves}; }
  BIGTORCH_ANYWHERE static constexpr Field high(int /*group*/) {
    return {2, 1, 0, Order::kBitEach};
  }
};

struct Q5_1 : Q4_1 {
  static constexpr int kBytes = 24;
  BIGTORCH_ANYWHERE static constexpr Field low(int /*group*/) { return {8, 4, 0, Order::kHalves}; }
  BIGTORCH_ANYWHERE static constexpr Field high(int /*group*/) {
    return {4, 1, 0, Order::kBitEach};
  }
};

struct IQ4_NL : Q4_0 {
  static constexpr int kZero = 0;
  /// -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113.
  BIGTORCH_ANYWHERE static constexpr CodeTable table() {
    return {0xF6EADDCFBFAD9881, 0x7159453526190D01};
  }
};

struct MXFP4 : Layout32 {
  static constexpr int kBytes = 17;
  static constexpr bool kScaleIsExponent = true;
  BIGTORCH_ANYWHERE static constexpr Field low(int /*group*/) { return {1, 4, 0, Order::kHalves}; }
  /// Twice the values of E2M1: 0, 1, 2, 3, 4, 6, 8, 12, and their negatives.
  BIGTORCH_ANYWHERE static constexpr CodeTable table() {
    return {0x0C08060403020100, 0xF4F8FAFCFDFEFF00};
  }
};

struct Q2_K : Layout256 {
  static constexpr int kBytes = 84, kSpan = 16, kScaleAt = 80, kOffsetAt = 82;
  BIGTORCH_ANYWHERE static constexpr Field low(int group) {
    return {16 + group / 4 * 32, 2, group % 4 * 2};
  }
  BIGTORCH_ANYWHERE static std::uint64_t scales(const std::uint8_t* block, int i) {
    return load<std::uint64_t>(block + 8 * i) & each_byte(15);
  }
  BIGTORCH_ANYWHERE static std::uint64_t offsets(const std::uint8_t* block, int i) {
    return load<std::uint64_t>(block + 8 * i) >> 4 & each_byte(15);
  }
};

struct Q3_K : Layout256 {
  static constexpr int kBytes = 110, kSpan = 16, kScaleAt = 108, kZero = 4;
  BIGTORCH_ANYWHERE static constexpr Field low(int group) {
    return {32 + group / 4 * 32, 2, group % 4 * 2};
  }
  BIGTORCH_ANYWHERE static constexpr Field high(int group) { return {0, 1, group}; }
  /// Eight bytes hold the low nibbles of the 6-bit scales, and four more their top two bits.
  BIGTORCH_ANYWHERE static std::uint64_t scales(const std::uint8_t* block, int i) {
    const std::uint64_t nibbles = load<std::uint64_t>(block + 96) >> 4 * i & each_byte(15);
    const std::uint64_t tops = load<std::uint32_t>(block + 104) >> 4 * i;
    return each_minus(nibbles | ((tops | tops >> 2 << 32) & each_byte(3)) << 4, 32);
  }
};

struct Q4_K : Layout256 {
  static constexpr int kBytes = 144, kOffsetAt = 2;
  BIGTORCH_ANYWHERE static constexpr Field low(int group) {
    return {16 + group / 2 * 32, 4, group % 2 * 4};
  }
  BIGTORCH_ANYWHERE static std::uint64_t scales(const std::uint8_t* block, int /*i*/) {
    return six_bits(load<std::uint32_t>(block + 4), load<std::uint32_t>(block + 12));
  }
  BIGTORCH_ANYWHERE static std::uint64_t offsets(const std::uint8_t* block, int /*i*/) {
    return six_bits(load<std::uint32_t>(block + 8), load<std::uint32_t>(block + 12) >> 4);
  }
  /// The first four numbers are the low six bits of the bytes of `word`. The other four take their
  /// top bits from what is left of it, and their low bits from `nibbles`.
  BIGTORCH_ANYWHERE static std::uint64_t six_bits(std::uint32_t word, std::uint32_t nibbles) {
    const std::uint64_t later = (nibbles & 0x0F0F0F0F) | (word >> 2 & 0x30303030);
    return (word & 0x3F3F3F3F) | later << 32;
  }
};

struct Q5_K : Q4_K {
  static constexpr int kBytes = 176;
  BIGTORCH_ANYWHERE static constexpr Field low(int group) {
    return {48 + group / 2 * 32, 4, group % 2 * 4};
  }
  BIGTORCH_ANYWHERE static constexpr Field high(int group) { return {16, 1, group}; }
};

struct Q6_K : Layout256 {
  static constexpr int kBytes = 210, kSpan = 16, kScaleAt = 208, kZero = 32;
  BIGTORCH_ANYWHERE static constexpr Field low(int group) {
    return {group / 4 * 64 + group % 2 * 32, 4, group % 4 / 2 * 4};
  }
  BIGTORCH_ANYWHERE static constexpr Field high(int group) {
    return {128 + group / 4 * 32, 2, group % 4 * 2};
  }
  BIGTORCH_ANYWHERE static std::uint64_t scales(const std::uint8_t* block, int i) {
    return load<std::uint64_t>(block + 192 + 8 * i);
  }
};

struct IQ4_XS : Layout256 {
  static constexpr int kBytes = 136;
  BIGTORCH_ANYWHERE static constexpr Field low(int group) {
    return {8 + group * 16, 4, 0, Order::kHalves};
  }
  BIGTORCH_ANYWHERE static constexpr CodeTable table() { return IQ4_NL::table(); }
  /// Two bytes hold the top two bits of the 6-bit scales, and four more their low nibbles.
  BIGTORCH_ANYWHERE static std::uint64_t scales(const std::uint8_t* block, int /*i*/) {
    return each_minus(
        spread<4>(load<std::uint32_t>(block + 4)) | spread<2>(load<std::uint16_t>(block + 2)) << 4,
        32);
  }
  /// Gives each of eight consecutive fields a byte of its own, by halving the runs three times.
  template <int kBits>
  BIGTORCH_ANYWHERE static std::uint64_t spread(std::uint64_t fields) {
    fields = (fields | fields << (32 - 4 * kBits)) & ((1ULL << 4 * kBits) - 1) * 0x100000001;
    fields = (fields | fields << (16 - 2 * kBits)) & ((1ULL << 2 * kBits) - 1) * 0x1000100010001;
    return (fields | fields << (8 - kBits)) & each_byte((1 << kBits) - 1);
  }
};

/// Calls `X(layout, its number in a GGUF file)` for each block type.
#define BIGTORCH_BLOCK_TYPES(X) \
  X(Q4_0, 2)                    \
  X(Q4_1, 3)                    \
  X(Q5_0, 6)                    \
  X(Q5_1, 7)                    \
  X(Q8_0, 8)                    \
  X(Q2_K, 10)                   \
  X(Q3_K, 11)                   \
  X(Q4_K, 12)                   \
  X(Q5_K, 13)                   \
  X(Q6_K, 14)                   \
  X(IQ4_NL, 20)                 \
  X(IQ4_XS, 23)                 \
  X(MXFP4, 39)

#define BIGTORCH_NUMBER(Layout, number) inline constexpr std::uint32_t k##Layout = number;
BIGTORCH_BLOCK_TYPES(BIGTORCH_NUMBER)
#undef BIGTORCH_NUMBER

/// Calls `visit` with the layout of this type. Returns false if there is none.
template <class Visit>
bool with_layout(std::uint32_t type, const Visit& visit) {
  switch (type) {
#define BIGTORCH_VISIT(Layout, number) \
  case number:                         \
    visit(Layout());                   \
    return true;
    BIGTORCH_BLOCK_TYPES(BIGTORCH_VISIT)
#undef BIGTORCH_VISIT
    default:
      return false;
  }
}

BIGTORCH_ANYWHERE float float_from_bits(std::uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

BIGTORCH_ANYWHERE float float_from_half(std::uint16_t half) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(half));
#else
  // Masks take the place of branches, so that the compiler can use vectors.
  const std::uint32_t size = half & 0x7FFF;
  const std::uint32_t is_subnormal = -static_cast<std::uint32_t>(size < 0x400);
  const std::uint32_t is_special = -static_cast<std::uint32_t>(size >= 0x7C00);
  // A subnormal number is first given the leading one that it lacks.
  const float value = float_from_bits(((size << 13) + (112 << 23) + (is_subnormal & 1 << 23)) |
                                      (is_special & 0x7F800000)) -
                      float_from_bits(is_subnormal & 113 << 23);
  return value * float_from_bits((half & 0x8000U) << 16 | 127 << 23);
#endif
}

BIGTORCH_ANYWHERE float half_at(const std::uint8_t* bytes) {
  return float_from_half(load<std::uint16_t>(bytes));
}

/// 2^(byte - 128), which is half of an E8M0 scale since MXFP4's table is doubled.
BIGTORCH_ANYWHERE float half_power_at(const std::uint8_t* byte) {
  return float_from_bits(*byte < 2 ? 0x200000U << *byte : (*byte - 1U) << 23);
}

/// Fields `first` to `first + 7` of a group, a byte each.
template <class Layout>
BIGTORCH_ANYWHERE std::uint64_t eight_fields(const std::uint8_t* block, Field field, int first) {
  const std::uint8_t* bytes = block + field.at;
  if (field.order == Order::kBitEach) {
    const std::uint64_t own_bits = each_byte(bytes[first / 8]) & 0x8040201008040201;
    return (own_bits + each_byte(127)) >> 7 & each_byte(1);
  }
  const bool halves = field.order == Order::kHalves;
  const auto fields =
      load<std::uint64_t, Layout::kBytes % 2 == 0>(bytes + (halves ? first % 16 : first));
  return fields >> (halves ? first / 16 * 4 : field.shift) & each_byte((1 << field.bits) - 1);
}

BIGTORCH_ANYWHERE float signed_byte(std::uint64_t bytes, int index) {
  return static_cast<std::int8_t>(bytes >> 8 * index);
}

/// Writes values `first` to `first + 7` of a row, where `first` is a multiple of eight.
template <class Layout>
BIGTORCH_ANYWHERE void decode_eight(const std::uint8_t* row, std::uint64_t first, float* values) {
  const std::uint8_t* block = row + first / Layout::kValues * Layout::kBytes;
  const auto within = static_cast<int>(first % Layout::kValues);
  float scale = Layout::kScaleIsExponent ? half_power_at(block) : half_at(block + Layout::kScaleAt);
  float offset = 0;
  if constexpr (Layout::kOffsetAt >= 0)
    offset = half_at(block + Layout::kOffsetAt) * (Layout::kAddsOffset ? -1.0F : 1.0F);
  if constexpr (Layout::kValues > kGroup) {
    const int span = within / Layout::kSpan;
    scale *= signed_byte(Layout::scales(block, span / 8), span % 8);
    if constexpr (Layout::kOffsetAt >= 0)
      offset *= signed_byte(Layout::offsets(block, span / 8), span % 8);
  }
  const Field low = Layout::low(within / kGroup);
  std::uint64_t codes = eight_fields<Layout>(block, low, within % kGroup);
  if constexpr (Layout::high(0).bits > 0)
    codes |= eight_fields<Layout>(block, Layout::high(within / kGroup), within % kGroup)
             << low.bits;
  if constexpr (Layout::kZero > 0) codes = each_minus(codes, Layout::kZero);
  constexpr CodeTable kTable = Layout::table();
  for (int j = 0; j < 8; ++j) {
    float code = signed_byte(codes, j);
    if constexpr (kTable.low != 0) {
      const auto index = static_cast<int>(codes >> 8 * j & 15);
      code = signed_byte(index < 8 ? kTable.low : kTable.high, index % 8);
    }
    values[j] = scale * code - offset;
  }
}

}  // namespace bigtorch::detail::kernels
