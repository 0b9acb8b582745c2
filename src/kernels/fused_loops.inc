// Part of fused.cpp: the loops, which are compiled for each instruction set.

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 8>;
using Ints = hn::Repartition<std::int32_t, Floats>;
using Shorts = hn::Repartition<std::int16_t, Floats>;
using Bytes = hn::Repartition<std::uint8_t, Floats>;
constexpr int kLanes = hn::MaxLanes(Floats());

/// Four sums take turns, so that an addition need not wait for the one before.
class Sums {
 public:
  HWY_INLINE Sums() : a_(hn::Zero(Floats())), b_(a_), c_(a_), d_(a_) {}

  HWY_INLINE void add(hn::Vec<Floats> weights, hn::Vec<Floats> input) {
    const auto added = hn::MulAdd(weights, input, a_);
    a_ = b_;
    b_ = c_;
    c_ = d_;
    d_ = added;
  }

  HWY_INLINE void add(hn::Vec<Floats> weights, const float* input) {
    add(weights, hn::Load(Floats(), input));
  }

  [[nodiscard]] HWY_INLINE hn::Vec<Floats> joined() const {
    return hn::Add(hn::Add(a_, b_), hn::Add(c_, d_));
  }

 private:
  hn::Vec<Floats> a_, b_, c_, d_;
};

// Each kind of codes has `add`, which adds the products of kStep codes with the input, and `unit`,
// which is what the sum of a row must be multiplied by.

/// An e4m3 number in the bits of an fp16 one is its value divided by 256, even if it is subnormal.
struct E4m3Codes {
  static constexpr int kBits = 8;
  /// That does not hold for NaN, which is the largest code of either sign.
  hn::Vec<Bytes> largest;

  HWY_INLINE explicit E4m3Codes(const float* /*table*/) : largest(hn::Zero(Bytes())) {}

  HWY_INLINE void add(const std::uint8_t* codes, const float* input, Sums& sums) {
    for (int i = 0; i < kStep; i += 4 * kLanes)
      largest = hn::Max(largest, hn::Or(hn::LoadU(Bytes(), codes + i), hn::Set(Bytes(), 0x80)));
    const hn::Half<Shorts> half;
    const hn::Rebind<hwy::float16_t, Floats> fp16;
    _Pragma("GCC unroll 4") for (int i = 0; i < kStep; i += 2 * kLanes) {
      const auto bytes = hn::LoadU(hn::Rebind<std::int8_t, Shorts>(),
                                   reinterpret_cast<const std::int8_t*>(codes + i));
      // Widening leaves a copy of the sign in the exponent's top bit.
      const auto bits =
          hn::And(hn::ShiftLeft<7>(hn::PromoteTo(Shorts(), bytes)), hn::Set(Shorts(), ~0x4000));
      sums.add(hn::PromoteTo(Floats(), hn::BitCast(fp16, hn::LowerHalf(half, bits))), input + i);
      sums.add(hn::PromoteTo(Floats(), hn::BitCast(fp16, hn::UpperHalf(half, bits))),
               input + i + kLanes);
    }
  }

  [[nodiscard]] HWY_INLINE float unit() const {
    const bool has_nan = !hn::AllFalse(Bytes(), hn::Eq(largest, hn::Set(Bytes(), 0xFF)));
    return has_nan ? std::numeric_limits<float>::quiet_NaN() : 256;
  }
};

/// Integers with 128 added.
struct ByteCodes {
  static constexpr int kBits = 8;

  explicit ByteCodes(const float* /*table*/) {}

  static HWY_INLINE void add(const std::uint8_t* codes, const float* input, Sums& sums) {
    _Pragma("GCC unroll 8") for (int i = 0; i < kStep; i += kLanes) {
      const auto bytes = hn::LoadU(hn::Rebind<std::uint8_t, Floats>(), codes + i);
      const auto values = hn::Sub(hn::PromoteTo(Ints(), bytes), hn::Set(Ints(), 128));
      sums.add(hn::ConvertTo(Floats(), values), input + i);
    }
  }

  static float unit() { return 1; }
};

/// Any 16 numbers, as 16 bits that two tables of bytes give. Small integers and MXFP4's numbers are
/// exact as bf16. Others, such as NF4's, are rounded to integers, within 2e-5 of the largest.
template <bool kAreBf16>
class NibbleCodes {
 public:
  static constexpr int kBits = 4;

  explicit NibbleCodes(const float* table) : step_(largest_magnitude(table, 16) / 32767) {
    for (int code = 0; code < 16; ++code) {
      const std::int64_t bits = kAreBf16 ? std::bit_cast<std::int32_t>(table[code]) >> 16
                                         : std::lround(table[code] / step_);
      low_bytes_[code] = static_cast<std::uint8_t>(bits);
      high_bytes_[code] = static_cast<std::uint8_t>(bits >> 8);
    }
  }

  HWY_INLINE void add(const std::uint8_t* bytes, const float* input, Sums& sums) const {
    const Bytes tag;
    const auto both = hn::LoadDup128(tag, bytes);
    const auto shifted = hn::BitCast(tag, hn::ShiftRight<4>(hn::BitCast(Shorts(), both)));
    // A vector of eight lanes takes the low and the high nibbles at once.
    _Pragma("GCC unroll 2") for (int i = 0; i < 8; i += kLanes) {
      auto codes = i == 0 ? both : shifted;
      if constexpr (kLanes == 8) codes = hn::ConcatUpperLower(tag, shifted, both);
      codes = hn::And(codes, hn::Set(tag, 15));
      const auto low = hn::TableLookupBytes(hn::LoadDup128(tag, low_bytes_.data()), codes);
      const auto high = hn::TableLookupBytes(hn::LoadDup128(tag, high_bytes_.data()), codes);
      add_pairs(hn::InterleaveLower(tag, low, high), input + i, sums);
      add_pairs(hn::InterleaveUpper(tag, low, high), input + i + 16, sums);
    }
  }

  [[nodiscard]] float unit() const { return kAreBf16 ? 1 : step_ / 65536; }

 private:
  /// Moves the even numbers and then the odd ones into the upper halves of their lanes.
  static HWY_INLINE void add_pairs(hn::Vec<Bytes> bytes, const float* input, Sums& sums) {
    const auto even = hn::ShiftLeft<16>(hn::BitCast(Ints(), bytes));
    const auto odd = hn::And(hn::BitCast(Ints(), bytes), hn::Set(Ints(), ~0xFFFF));
    sums.add(kAreBf16 ? hn::BitCast(Floats(), even) : hn::ConvertTo(Floats(), even), input);
    sums.add(kAreBf16 ? hn::BitCast(Floats(), odd) : hn::ConvertTo(Floats(), odd), input + 8);
  }

  float step_;
  alignas(16) std::array<std::uint8_t, 16> low_bytes_{};
  alignas(16) std::array<std::uint8_t, 16> high_bytes_{};
};

/// One thread's room for the scales and the zeros of a row.
struct RowScales {
  Buffer<float> scales;
  Buffer<float> zeros;

  /// What the zeros subtract from the product with a row of the input whose groups have `sums`.
  [[nodiscard]] HWY_INLINE float offset(const float* sums, std::int64_t count) const {
    auto partial = hn::Zero(Floats());
    std::int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      const auto both =
          hn::Mul(hn::Load(Floats(), scales.data() + i), hn::Load(Floats(), zeros.data() + i));
      partial = hn::MulAdd(both, hn::LoadU(Floats(), sums + i), partial);
    }
    float total = hn::GetLane(hn::SumOfLanes(Floats(), partial));
    for (; i < count; ++i) total += scales.data()[i] * zeros.data()[i] * sums[i];
    return total;
  }
};

/// The product of one row with one row of the input, before zeros and the factor are applied.
template <class Codes>
HWY_INLINE float dot_row(const ScaledRows& rows, std::int64_t row, Codes codes, const float* scales,
                         const float* input) {
  const std::uint8_t* data = rows.data + row * rows.row_bytes;
  const std::int64_t ahead = std::min<std::int64_t>(2, rows.count - 1 - row) * rows.row_bytes;
  const std::int64_t group_size = rows.group_size;
  auto sum = hn::Zero(Floats());
  const auto add_step = [&](Sums& sums) HWY_ATTR {
    __builtin_prefetch(data + ahead);
    codes.add(data, input, sums);
    data += kStep * Codes::kBits / 8;
    input += kStep;
  };
  for (std::int64_t left = rows.length; left > 0; left -= group_size, ++scales) {
    Sums sums;
    add_step(sums);
    for (std::int64_t i = std::min(left, group_size); i > kStep; i -= kStep) add_step(sums);
    sum = hn::MulAdd(sums.joined(), hn::Set(Floats(), *scales), sum);
  }
  return hn::GetLane(hn::SumOfLanes(Floats(), sum)) * codes.unit();
}

template <class Codes>
void multiply_in_order(const ScaledRows& rows, const FusedInput& input, std::int64_t begin,
                       std::int64_t end, float* out) {
  const std::int64_t groups = rows.group_count;
  const Codes codes(rows.table);
  RowScales own{Buffer<float>(groups), Buffer<float>(groups)};
  for (std::int64_t row = begin; row < end; ++row) {
    rows.read_scales(row, own.scales.data(), own.zeros.data());
    for (std::int64_t i = 0; i < input.rows; ++i) {
      const float sum =
          dot_row(rows, row, codes, own.scales.data(), input.values.data() + i * rows.length);
      out[i * rows.count + row] =
          (sum - own.offset(input.sums.data() + i * groups, groups)) * rows.factor;
    }
  }
}

// With activation order each column has a scale of its own, which would take a slow gather. So each
// lane takes a row of the weight instead, and the scales of a column are one load.

using RowOfLane = std::array<const std::uint8_t*, kLanes>;

/// Four words of the row of lane `first`, and then those of the row four lanes on.
template <class Tag>
HWY_INLINE hn::Vec<Shorts> four_words(Tag tag, const RowOfLane& rows, int first, std::int64_t at) {
  if constexpr (hn::MaxLanes(Tag()) == 16) {
    return hn::BitCast(Shorts(), hn::LoadU(tag, rows[first] + at));
  } else {
    const hn::Half<Tag> half;
    return hn::BitCast(Shorts(), hn::Combine(tag, hn::LoadU(half, rows[first + 4] + at),
                                             hn::LoadU(half, rows[first] + at)));
  }
}

/// Writes kStep codes of each row as [word, lane], with the nibbles as signed integers.
HWY_INLINE void transpose_step(const RowOfLane& rows, std::int64_t at, std::int32_t* words) {
  const Ints tag;
  const auto load = [&](int first) HWY_ATTR {
    return hn::Xor(hn::BitCast(tag, four_words(Bytes(), rows, first, at)),
                   hn::Set(tag, ~0x77777777));
  };
  const auto store = [&](hn::Vec<Ints> even, hn::Vec<Ints> odd, std::int32_t* to) HWY_ATTR {
    hn::Store(hn::InterleaveLower(tag, even, odd), tag, to);
    hn::Store(hn::InterleaveUpper(tag, even, odd), tag, to + kLanes);
  };
  const auto a = load(0);
  const auto b = load(1);
  const auto c = load(2);
  const auto d = load(3);
  store(hn::InterleaveLower(tag, a, c), hn::InterleaveLower(tag, b, d), words);
  store(hn::InterleaveUpper(tag, a, c), hn::InterleaveUpper(tag, b, d), words + 2 * kLanes);
}

/// The product of each lane's row with one row of the input. `scales` are [group, lane].
HWY_INLINE hn::Vec<Floats> dot_lanes(const std::int32_t* words, const float* scales,
                                     const std::vector<std::uint32_t>& groups, const float* input,
                                     const std::uint8_t* ahead) {
  Sums sums;
  for (std::size_t first = 0; first < groups.size(); first += 8, words += kLanes) {
    __builtin_prefetch(ahead + first * kLanes / 2);
    const auto word = hn::Load(Ints(), words);
    _Pragma("GCC unroll 8") for (int i = 0; i < 8; ++i) {
      const auto code = hn::ShiftRight<28>(hn::ShiftLeftSame(word, 28 - 4 * i));
      const auto scale = hn::Load(Floats(), scales + std::size_t{groups[first + i]} * kLanes);
      sums.add(hn::Mul(hn::ConvertTo(Floats(), code), scale), hn::Set(Floats(), input[first + i]));
    }
  }
  return sums.joined();
}

void multiply_out_of_order(const ScaledRows& rows, const FusedInput& input, std::int64_t begin,
                           std::int64_t end, float* out) {
  const std::int64_t groups = rows.group_count;
  RowScales own{Buffer<float>(groups), Buffer<float>(groups)};
  Buffer<float> scales(groups * kLanes);
  Buffer<float> offsets(input.rows * kLanes);
  Buffer<std::int32_t> words(rows.length / 8 * kLanes);
  for (std::int64_t first = begin; first < end; first += kLanes) {
    RowOfLane data{};
    for (int lane = 0; lane < kLanes; ++lane) {
      const std::int64_t row = std::min(first + lane, end - 1);
      data[lane] = rows.data + row * rows.row_bytes;
      rows.read_scales(row, own.scales.data(), own.zeros.data());
      for (std::int64_t i = 0; i < groups; ++i)
        scales.data()[i * kLanes + lane] = own.scales.data()[i];
      for (std::int64_t i = 0; i < input.rows; ++i)
        offsets.data()[i * kLanes + lane] = own.offset(input.sums.data() + i * groups, groups);
    }
    for (std::int64_t i = 0; i < rows.length; i += kStep)
      transpose_step(data, i / 2, words.data() + i / 8 * kLanes);
    const std::uint8_t* ahead = data[0] + (first + kLanes < end ? kLanes * rows.row_bytes : 0);
    for (std::int64_t i = 0; i < input.rows; ++i) {
      const auto sums = dot_lanes(words.data(), scales.data(), input.groups,
                                  input.values.data() + i * rows.length, ahead);
      const auto offset = hn::Load(Floats(), offsets.data() + i * kLanes);
      std::array<float, kLanes> results{};
      hn::StoreU(hn::Mul(hn::Sub(sums, offset), hn::Set(Floats(), rows.factor)), Floats(),
                 results.data());
      std::copy_n(results.data(), std::min<std::int64_t>(kLanes, end - first),
                  out + i * rows.count + first);
    }
  }
}

FusedLoop loop_for(const ScaledRows& rows) {
  if (rows.length == 0 || rows.length % kStep != 0) return nullptr;
  if (rows.groups != nullptr) {
    const bool serves = rows.bits == 4 && !rows.high_nibble_first && are_integers(rows);
    return serves ? multiply_out_of_order : nullptr;
  }
  if (rows.group_size % kStep != 0) return nullptr;
  if (rows.bits == 8 && are_e4m3(rows)) return multiply_in_order<E4m3Codes>;
  if (rows.bits == 8 && are_integers(rows)) return multiply_in_order<ByteCodes>;
  if (rows.bits != 4) return nullptr;
  const auto is_bf16 = [](float value) { return std::bit_cast<std::uint32_t>(value) % 65536 == 0; };
  if (std::all_of(rows.table, rows.table + 16, is_bf16))
    return multiply_in_order<NibbleCodes<true>>;
  const bool has_unit = std::isnormal(largest_magnitude(rows.table, 16) * 0x1p-31F);
  return has_unit ? multiply_in_order<NibbleCodes<false>> : nullptr;
}
