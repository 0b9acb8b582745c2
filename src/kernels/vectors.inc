// What all the loops use, compiled for each instruction set.

namespace hn = hwy::HWY_NAMESPACE;

/// The including file sets kMostLanes. It is eight where the work comes in groups of 32 codes.
using Floats = hn::CappedTag<float, kMostLanes>;
using Ints = hn::Repartition<std::int32_t, Floats>;
using Shorts = hn::Repartition<std::int16_t, Floats>;
using Words = hn::Repartition<std::uint16_t, Floats>;
using Bytes = hn::Repartition<std::uint8_t, Floats>;
constexpr int kLanes = hn::MaxLanes(Floats());

HWY_INLINE float total(hn::Vec<Floats> values) {
  return hn::GetLane(hn::SumOfLanes(Floats(), values));
}

/// For a vector that covers 4 × kLanes of 32 codes from `first` on: `earlier` in the lanes of the
/// first 16 codes, and `later` in the others.
template <class Tag>
HWY_INLINE hn::Vec<Tag> by_half(Tag tag, int first, hn::Vec<Tag> earlier, hn::Vec<Tag> later) {
  if constexpr (kLanes == 8) return hn::ConcatUpperLower(tag, later, earlier);
  return first == 0 ? earlier : later;
}

/// A sum of products in two vectors that take turns, so that an addition need not wait for the one
/// before.
class AlternatingSum {
 public:
  HWY_INLINE AlternatingSum() : next_(hn::Zero(Floats())), other_(hn::Zero(Floats())) {}

  HWY_INLINE void add(hn::Vec<Floats> a, hn::Vec<Floats> b) {
    const auto added = hn::MulAdd(a, b, next_);
    next_ = other_;
    other_ = added;
  }

  [[nodiscard]] HWY_INLINE hn::Vec<Floats> lanes() const { return hn::Add(next_, other_); }

 private:
  hn::Vec<Floats> next_;
  hn::Vec<Floats> other_;
};

/// Sums of products of 16-bit integers. Lane i collects those of lanes 2i and 2i + 1.
class PairSums {
 public:
  HWY_INLINE PairSums() : first_(hn::Zero(Ints())), second_(hn::Zero(Ints())) {}

  HWY_INLINE void add(hn::Vec<Shorts> a, hn::Vec<Shorts> b) {
    first_ = hn::ReorderWidenMulAccumulate(Ints(), a, b, first_, second_);
#if HWY_ARCH_X86 && HWY_COMPILER_GCC_ACTUAL
    // Left free to reorder the additions, g++ keeps so many products that it runs out of registers.
    asm volatile("" : "+v"(first_.raw));
#endif
  }

  [[nodiscard]] HWY_INLINE hn::Vec<Floats> as_floats() const {
    return hn::ConvertTo(Floats(), hn::RearrangeToOddPlusEven(first_, second_));
  }

 private:
  hn::Vec<Ints> first_;
  hn::Vec<Ints> second_;
};

/// A vector of fp16 or bf16 numbers as fp32.
template <class Halves>
HWY_INLINE hn::Vec<Floats> widened(Halves halves) {
  const auto values = hn::PromoteTo(Floats(), halves);
  if constexpr (HWY_TARGET == HWY_SSE4 && std::is_same_v<hn::TFromV<Halves>, hwy::float16_t>) {
    // Without an instruction for it, Highway takes infinities and NaNs for numbers from 2^16 on.
    const auto is_special = hn::Gt(hn::Abs(values), hn::Set(Floats(), 65504));
    return hn::Or(values, hn::IfThenElseZero(is_special, hn::Set(Floats(), INFINITY)));
  }
  return values;
}
