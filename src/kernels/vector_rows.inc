// Part of vector_kernels.cpp: the loops over packed bytes, which are compiled for each layout.

/// The codes in one vector: a whole group, or half of one.
constexpr int kCodes = 4 * kLanes;

template <class Layout>
constexpr bool kHasTable = Layout::table().low != 0;

/// Shifts up or, if negative, down. Bits cross between neighbouring bytes, so a mask must follow.
template <int kBits>
HWY_INLINE hn::Vec<Bytes> shifted(hn::Vec<Bytes> bytes) {
  const auto words = hn::BitCast(Words(), bytes);
  if constexpr (kBits > 0) return hn::BitCast(Bytes(), hn::ShiftLeft<kBits>(words));
  if constexpr (kBits < 0) return hn::BitCast(Bytes(), hn::ShiftRight<-kBits>(words));
  return bytes;
}

/// The fields of a group from kFirst on, a byte each, and moved up to bit kTo.
template <Field kField, int kFirst, int kTo>
HWY_INLINE hn::Vec<Bytes> fields(const std::uint8_t* block) {
  const Bytes tag;
  const std::uint8_t* bytes = block + kField.at;
  const auto mask = hn::Set(tag, ((1 << kField.bits) - 1) << kTo);
  if constexpr (kField.order == Order::kByteEach) {
    return hn::And(shifted<kTo - kField.shift>(hn::LoadU(tag, bytes + kFirst)), mask);
  } else if constexpr (kField.order == Order::kHalves) {
    const auto both = hn::LoadDup128(tag, bytes);
    return hn::And(by_half(tag, kFirst, both, shifted<-4>(both)), mask);
  } else {
    using Longs = hn::Repartition<std::uint64_t, Floats>;
    static constexpr std::array<std::uint64_t, 4> kByteOf{0, each_byte(1), each_byte(2),
                                                          each_byte(3)};
    const auto word = hn::BitCast(tag, hn::Set(Ints(), load<std::int32_t>(bytes)));
    const auto own_byte = hn::BitCast(tag, hn::LoadU(Longs(), kByteOf.data() + kFirst / 8));
    const auto own_bit = hn::BitCast(tag, hn::Set(Longs(), 0x8040201008040201));
    return hn::IfThenElseZero(hn::TestBit(hn::TableLookupBytes(word, own_byte), own_bit), mask);
  }
}

/// The codes of a block from kAt on as signed bytes, before Layout::kZero is subtracted.
template <class Layout, int kAt>
HWY_INLINE hn::Vec<Bytes> codes_at(const std::uint8_t* block, hn::Vec<Bytes> table) {
  constexpr Field kLow = Layout::low(kAt / kGroup);
  constexpr Field kHigh = Layout::high(kAt / kGroup);
  auto codes = fields<kLow, kAt % kGroup, 0>(block);
  if constexpr (kHigh.bits > 0)
    codes = hn::Or(codes, fields<kHigh, kAt % kGroup, kLow.bits>(block));
  if constexpr (kHasTable<Layout>) codes = hn::TableLookupBytes(table, codes);
  return codes;
}

/// An fp16 number in every lane.
HWY_INLINE hn::Vec<Floats> repeated_half(const std::uint8_t* bytes) {
  const auto bits = hn::Set(hn::Rebind<std::uint16_t, Floats>(), load<std::uint16_t>(bytes));
  return widened(hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
}

/// The products of an fp16 number with signed bytes, from byte `first` on.
HWY_INLINE hn::Vec<Floats> multiples(const std::uint8_t* half, std::uint64_t bytes, int first) {
  const auto narrow = hn::LoadU(hn::Rebind<std::int8_t, Floats>(),
                                reinterpret_cast<const std::int8_t*>(&bytes) + first);
  return hn::Mul(repeated_half(half), hn::ConvertTo(Floats(), hn::PromoteTo(Ints(), narrow)));
}

/// The scales of a block's spans from `first` on, or in every lane that of its only span.
template <class Layout>
HWY_INLINE hn::Vec<Floats> scales_at(const std::uint8_t* block, int first) {
  if constexpr (Layout::kScaleIsExponent) {
    return hn::Set(Floats(), half_power_at(block));
  } else if constexpr (Layout::kValues == kGroup) {
    return repeated_half(block + Layout::kScaleAt);
  } else {
    return multiples(block + Layout::kScaleAt, Layout::scales(block, first / 8), first % 8);
  }
}

template <class Layout>
HWY_INLINE hn::Vec<Floats> offsets_at(const std::uint8_t* block, int first) {
  if constexpr (Layout::kAddsOffset) {
    return hn::Neg(repeated_half(block + Layout::kOffsetAt));
  } else {
    return multiples(block + Layout::kOffsetAt, Layout::offsets(block, first / 8), first % 8);
  }
}

template <class Layout>
void read_scales(const CodeRow& row, float* scales, float* offsets) {
  constexpr int kSpans = Layout::kValues / Layout::kSpan;
  const std::uint8_t* block = row.data;
  const std::int64_t spans = row.length / Layout::kSpan;
  const auto store = [](hn::Vec<Floats> values, float* to) HWY_ATTR {
    kSpans == 1 ? void(*to = hn::GetLane(values)) : hn::StoreU(values, Floats(), to);
  };
  for (std::int64_t s = 0; s < spans; s += kSpans, block += Layout::kBytes) {
    for (int j = 0; j < kSpans; j += kLanes) {
      store(scales_at<Layout>(block, j), scales + s + j);
      if constexpr (Layout::kOffsetAt >= 0) store(offsets_at<Layout>(block, j), offsets + s + j);
    }
  }
}

/// Gives `sink` each vector of codes in a row, in order.
template <class Layout, class Sink, int... kVectors>
HWY_INLINE void for_each_vector(const CodeRow& row, Sink& sink,
                                std::integer_sequence<int, kVectors...> /*of a block*/) {
  alignas(16) static constexpr CodeTable kTable = Layout::table();
  const auto table = hn::LoadDup128(Bytes(), reinterpret_cast<const std::uint8_t*>(&kTable));
  const std::uint8_t* data = row.data;
  const std::uint8_t* ahead = row.ahead;
  const std::int64_t bytes = row.length / Layout::kValues * Layout::kBytes;
  for (std::int64_t at = 0; at < bytes; at += Layout::kBytes) {
    for (int line = 0; line < Layout::kBytes; line += 64) __builtin_prefetch(ahead + at + line);
    sink.begin_block(data + at, /*is_last=*/at + Layout::kBytes == bytes);
    (sink.template take<kVectors * kCodes>(data + at, table), ...);
    sink.end_block();
  }
}

template <class Layout>
using VectorsOfBlock = std::make_integer_sequence<int, Layout::kValues / kCodes>;

template <class Layout>
struct DotSink {
  static constexpr int kSpans = Layout::kValues / Layout::kSpan;

  /// Codes that are one field of a byte need no shift. Their factors are divided instead.
  static constexpr bool kMasksInPlace = Layout::low(0).order == Order::kByteEach &&
                                        Layout::low(0).bits < 8 && Layout::high(0).bits == 0;
  static constexpr std::array<float, kSpans> kUnits = [] {
    std::array<float, kSpans> units{};
    for (int i = 0; i < kSpans; ++i)
      units[i] = 1.0F / static_cast<float>(1 << Layout::low(i * Layout::kSpan / kGroup).shift);
    return units;
  }();

  Scaled input;
  /// What the sum of each span is multiplied by, in this block and in the next.
  float* factors;
  float* next_factors;
  /// That of a block with only one span.
  hn::Vec<Floats> factor;
  AlternatingSum sum;
  hn::Vec<Floats> offset_sum;

  /// Finds the factors of a block, whose spans start `skipped` after the input's present one.
  HWY_INLINE void prepare(const std::uint8_t* block, int skipped, float* out) {
    const auto of_input = [](const float* values) HWY_ATTR {
      return kSpans == 1 ? hn::Set(Floats(), *values) : hn::LoadU(Floats(), values);
    };
    _Pragma("GCC unroll 4") for (int j = 0; j < kSpans; j += kLanes) {
      const auto scales = scales_at<Layout>(block, j);
      factor = hn::Mul(scales, of_input(input.scales + skipped + j));
      if constexpr (kMasksInPlace) factor = hn::Mul(factor, hn::LoadU(Floats(), kUnits.data() + j));
      if constexpr (kSpans > 1) hn::StoreU(factor, Floats(), out + j);
      const auto sums = of_input(input.offsets + skipped + j);
      if constexpr (Layout::kOffsetAt >= 0)
        offset_sum = hn::MulAdd(offsets_at<Layout>(block, j), sums, offset_sum);
      // A zero is cheaper to treat as an offset of kZero × scale than to subtract from each code.
      if constexpr (Layout::kZero > 0) offset_sum = hn::MulAdd(scales, sums, offset_sum);
    }
  }

  /// The factors of a large block take long to arrive, so they are started one block early.
  HWY_INLINE void begin_block(const std::uint8_t* block, bool is_last) {
    if constexpr (kSpans == 1) prepare(block, 0, nullptr);
    if constexpr (Layout::kValues > kGroup) {
      std::swap(factors, next_factors);
      if (!is_last) prepare(block + Layout::kBytes, kSpans, next_factors);
    }
  }

  /// Shifts widen the even and the odd codes more cheaply than shuffles would widen them in order,
  /// so the input has its even elements first too.
  template <int kAt>
  HWY_INLINE void take(const std::uint8_t* block, hn::Vec<Bytes> table) {
    PairSums products;
    const auto add = [&](hn::Vec<Shorts> even, hn::Vec<Shorts> odd) HWY_ATTR {
      products.add(even, hn::LoadU(Shorts(), input.codes + kAt));
      products.add(odd, hn::LoadU(Shorts(), input.codes + kAt + kCodes / 2));
    };
    if constexpr (kMasksInPlace) {
      constexpr Field kLow = Layout::low(kAt / kGroup);
      const auto pairs = hn::BitCast(Shorts(), hn::LoadU(Bytes(), block + kLow.at + kAt % kGroup));
      const auto mask = hn::Set(Shorts(), ((1 << kLow.bits) - 1) << kLow.shift);
      add(hn::And(pairs, mask), hn::And(hn::ShiftRight<8>(pairs), mask));
    } else {
      constexpr bool kSigned = Layout::low(0).bits == 8 || kHasTable<Layout>;
      const auto pairs = hn::BitCast(Shorts(), codes_at<Layout, kAt>(block, table));
      add(kSigned ? hn::ShiftRight<8>(hn::ShiftLeft<8>(pairs))
                  : hn::And(pairs, hn::Set(Shorts(), 0xFF)),
          hn::ShiftRight<8>(pairs));
    }
    const float* own = factors + kAt / Layout::kSpan;
    if constexpr (kSpans > 1) factor = hn::Set(Floats(), own[0]);
    if constexpr (Layout::kSpan < kCodes)
      factor = by_half(Floats(), 0, factor, hn::Set(Floats(), own[1]));
    sum.add(products.as_floats(), factor);
  }

  HWY_INLINE void end_block() {
    input = {input.codes + Layout::kValues, input.scales + kSpans, input.offsets + kSpans};
  }
};

template <class Layout>
void add_dots(const CodeRows& rows, std::int64_t begin, std::int64_t end, const Scaled& input,
              float* out) {
  alignas(32) std::array<float, 32> factors;
  const auto zero = hn::Zero(Floats());
  // With one span to a block, every lane collects all the offsets.
  constexpr float kShare = DotSink<Layout>::kSpans == 1 ? 1.0F / kLanes : 1.0F;
  const auto multiple = hn::Set(Floats(), Layout::kZero > 0 ? kShare * Layout::kZero : kShare);
  for (std::int64_t index = begin; index < end; ++index) {
    const CodeRow row = rows.at(index);
    DotSink<Layout> sink{input, factors.data(), factors.data() + 16, zero, {}, zero};
    if constexpr (Layout::kValues > kGroup) sink.prepare(row.data, 0, sink.next_factors);
    for_each_vector<Layout>(row, sink, VectorsOfBlock<Layout>());
    out[index] += total(hn::NegMulAdd(sink.offset_sum, multiple, sink.sum.lanes()));
  }
}

template <class Layout>
struct UnpackSink {
  std::int16_t* out;
  std::int64_t stride;

  HWY_INLINE void begin_block(const std::uint8_t* /*block*/, bool /*is_last*/) {}

  template <int kAt>
  HWY_INLINE void take(const std::uint8_t* block, hn::Vec<Bytes> table) {
    const auto codes = codes_at<Layout, kAt>(block, table);
    const hn::Rebind<std::int8_t, Shorts> half;
    const auto all =
        hn::BitCast(hn::RebindToSigned<Bytes>(), hn::Sub(codes, hn::Set(Bytes(), Layout::kZero)));
    std::int16_t* to = out + kAt / kGroup * stride + kAt % kGroup;
    hn::StoreU(hn::PromoteTo(Shorts(), hn::LowerHalf(half, all)), Shorts(), to);
    hn::StoreU(hn::PromoteTo(Shorts(), hn::UpperHalf(half, all)), Shorts(), to + kCodes / 2);
  }

  HWY_INLINE void end_block() { out += Layout::kValues / kGroup * stride; }
};

template <class Layout>
void unpack(const CodeRow& row, std::int16_t* codes, std::int64_t stride) {
  UnpackSink<Layout> sink{codes, stride};
  for_each_vector<Layout>(row, sink, VectorsOfBlock<Layout>());
}

RowKernels kernels_for_block_type(std::uint32_t type) {
  RowKernels kernels{};
  with_layout(type, [&]<class Layout>(Layout /*layout*/) {
    kernels = {read_scales<Layout>, add_dots<Layout>, unpack<Layout>};
  });
  return kernels;
}
