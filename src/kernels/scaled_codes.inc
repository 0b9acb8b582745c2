// Part of scaled_loops.cpp: how each kind of code becomes floats in vector registers.

/// The loops take this many codes at a time.
constexpr int kStep = 32;
constexpr int kVectors = kStep / kLanes;
/// The most bytes past a row's end that a loop reads.
constexpr int kOverread = 128;

/// What a kind of code has unless it says otherwise. It also has `at(step, vector)`, which gives
/// one vector of the codes that start at `step`, and is called for each vector of each step in
/// turn.
///
/// A code's value is its lane times that lane of `unit()`, less `bias()`. The loops apply those two
/// once for many codes.
struct PlainCodes {
  /// Comes before the first step of a run.
  static void start(const std::uint8_t* /*step*/) {}
  static HWY_INLINE hn::Vec<Floats> unit() { return hn::Set(Floats(), 1); }
  static float bias() { return 0; }
};

/// Integers with half their range added, of any width. Eight of them fill whole bytes. Each lane
/// takes the two bytes that hold its code, and masks it where it lies.
class IntegerCodes : public PlainCodes {
 public:
  explicit IntegerCodes(const ScaledRows& rows) : bits_(rows.bits) {
    for (int i = 0; i < 8; ++i) {
      const int byte = i * bits_ / 8;
      bytes_[i] = byte | (byte + 1) << 8;
      masks_[i] = ((1 << bits_) - 1) << i * bits_ % 8;
      units_[i] = 1.0F / static_cast<float>(1 << i * bits_ % 8);
    }
  }

  [[nodiscard]] HWY_INLINE hn::Vec<Floats> at(const std::uint8_t* step, int vector) const {
    const int lane = vector * kLanes % 8;
    const auto bytes = hn::LoadDup128(Bytes(), step + vector * kLanes / 8 * bits_);
    const auto pairs =
        hn::TableLookupBytes(bytes, hn::BitCast(Bytes(), hn::LoadU(Ints(), bytes_.data() + lane)));
    const auto codes = hn::ConvertTo(
        Floats(), hn::And(hn::BitCast(Ints(), pairs), hn::LoadU(Ints(), masks_.data() + lane)));
    // In a vector of four lanes, a lane's unit differs from one vector to the next.
    return kLanes == 8 ? codes : hn::Mul(codes, hn::LoadU(Floats(), units_.data() + lane));
  }

  [[nodiscard]] HWY_INLINE hn::Vec<Floats> unit() const {
    return kLanes == 8 ? hn::LoadU(Floats(), units_.data()) : hn::Set(Floats(), 1);
  }
  [[nodiscard]] float bias() const { return static_cast<float>(1 << (bits_ - 1)); }

 private:
  int bits_;
  std::array<std::int32_t, 8> bytes_{};
  std::array<std::int32_t, 8> masks_{};
  std::array<float, 8> units_{};
};

/// Signed bytes, or unsigned ones with 128 added.
template <class Byte>
struct ByteCodes : PlainCodes {
  explicit ByteCodes(const ScaledRows& /*rows*/) {}

  static HWY_INLINE hn::Vec<Floats> at(const std::uint8_t* step, int vector) {
    const auto bytes = hn::LoadU(hn::Rebind<Byte, Floats>(),
                                 reinterpret_cast<const Byte*>(step) + vector * kLanes);
    return hn::ConvertTo(Floats(), hn::PromoteTo(Ints(), bytes));
  }

  static float bias() { return std::is_signed_v<Byte> ? 0 : 128; }
};

/// e5m2 is the upper byte of an fp16 number. The bits of e4m3, one place lower, are an fp16 number
/// that is its value divided by 256, even if it is subnormal.
template <bool kIsE4m3>
class Fp8Codes : public PlainCodes {
 public:
  explicit Fp8Codes(const ScaledRows& /*rows*/) {}

  HWY_INLINE void start(const std::uint8_t* step) {
    for (int i = 0; i < kOverread; i += 2 * kLanes)
      store_halves(step + i, slot(step + i / kStep * kStep) + i % kStep);
  }

  HWY_INLINE hn::Vec<Floats> at(const std::uint8_t* step, int vector) {
    std::int16_t* own = slot(step) + vector * kLanes;
    const auto bits = hn::Load(hn::Rebind<std::int16_t, Floats>(), own);
    const auto values = widened(hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
    if (vector % 2 == 1) store_halves(step + kOverread + (vector - 1) * kLanes, own - kLanes);
    return values;
  }

  static HWY_INLINE hn::Vec<Floats> unit() { return hn::Set(Floats(), kIsE4m3 ? 256 : 1); }

 private:
  HWY_INLINE std::int16_t* slot(const std::uint8_t* step) {
    return ring_.data() + (reinterpret_cast<std::uintptr_t>(step) & (kOverread - kStep));
  }

  static HWY_INLINE void store_halves(const std::uint8_t* codes, std::int16_t* halves) {
    const auto bytes =
        hn::LoadU(hn::Rebind<std::int8_t, Shorts>(), reinterpret_cast<const std::int8_t*>(codes));
    auto bits = hn::ShiftLeft < kIsE4m3 ? 7 : 8 > (hn::PromoteTo(Shorts(), bytes));
    // Widening leaves a copy of the sign in the exponent's top bit, which should be set only for a
    // NaN. That is the code with all seven bits set, so adding one to it carries into the copy.
    if constexpr (kIsE4m3)
      bits =
          hn::Xor(bits, hn::And(hn::Add(bits, hn::Set(Shorts(), 0x80)), hn::Set(Shorts(), 0x4000)));
    hn::Store(bits, Shorts(), halves);
  }

  /// The next codes as fp16. That widens faster from memory than from a register, provided that it
  /// was stored a few steps before.
  alignas(32) std::array<std::int16_t, kOverread> ring_{};
};

/// Any 16 numbers as 16-bit integers, which two tables of bytes give.
class NibbleTable {
 public:
  /// Four products of this with 16-bit inputs fit 32 bits. As a multiple of 12, it keeps MXFP4's
  /// numbers whole. It rounds NF4's by up to 3e-5, but their mean by only 2e-7, which matters for
  /// an input that is all positive.
  static constexpr float kLargest = 15156;

  /// Whether the roundings of this table cancel so too.
  static bool suits(const ScaledRows& rows) {
    const float unit = largest_magnitude(rows.table, 16) / kLargest;
    float error = 0;
    for (int code = 0; code < 16; ++code) error += std::remainder(rows.table[code], unit);
    return std::isnormal(unit / 65536) && std::abs(error) < 0.1F * unit;
  }

  /// `column` says which code of a step is wanted at each of the 32 places.
  NibbleTable(const ScaledRows& rows, int (*column)(int place))
      : unit_(largest_magnitude(rows.table, 16) / kLargest) {
    for (int code = 0; code < 16; ++code) {
      const auto number = static_cast<int>(std::lrint(rows.table[code] / unit_));
      low_bytes_[code] = static_cast<std::uint8_t>(number);
      high_bytes_[code] = static_cast<std::uint8_t>(number >> 8);
    }
    for (int place = 0; place < kStep; ++place) {
      bytes_[place] = column(place) / 2;
      lifts_[place / 2] = (column(place) % 2 == 1) != rows.high_nibble_first ? 1 : 16;
    }
  }

  /// The numbers of the first or the second eight of each 16 places, from place `first` on.
  [[nodiscard]] HWY_INLINE hn::Vec<Shorts> numbers(const std::uint8_t* step, int first,
                                                   bool second) const {
    const Bytes tag;
    const auto bytes =
        hn::TableLookupBytes(hn::LoadDup128(tag, step), hn::LoadU(tag, bytes_.data() + first));
    const auto lifted =
        hn::Mul(hn::BitCast(Shorts(), bytes), hn::LoadU(Shorts(), lifts_.data() + first / 2));
    const auto codes = hn::And(hn::BitCast(tag, hn::ShiftRight<4>(lifted)), hn::Set(tag, 15));
    const auto low = hn::TableLookupBytes(hn::LoadDup128(tag, low_bytes_.data()), codes);
    const auto high = hn::TableLookupBytes(hn::LoadDup128(tag, high_bytes_.data()), codes);
    return hn::BitCast(Shorts(), second ? hn::InterleaveUpper(tag, low, high)
                                        : hn::InterleaveLower(tag, low, high));
  }

  [[nodiscard]] float unit() const { return unit_; }

 private:
  float unit_;
  alignas(16) std::array<std::uint8_t, 16> low_bytes_{};
  alignas(16) std::array<std::uint8_t, 16> high_bytes_{};
  std::array<std::uint8_t, kStep> bytes_{};
  /// Multiplying by these brings the wanted nibble of each byte to the top.
  std::array<std::int16_t, kStep / 2> lifts_{};
};

class NibbleCodes : public PlainCodes {
 public:
  explicit NibbleCodes(const ScaledRows& rows)
      : table_(rows, [](int place) {
          return place % 16 / 8 * 16 + place % 2 * 8 + place / 16 * 4 + place % 8 / 2;
        }) {}

  /// Moves the even numbers or the odd ones into the upper halves of their lanes.
  [[nodiscard]] HWY_INLINE hn::Vec<Floats> at(const std::uint8_t* step, int vector) const {
    const int column = vector * kLanes;
    const auto pairs = hn::BitCast(Ints(), table_.numbers(step, column % 8 * 4, column >= 16));
    return hn::ConvertTo(Floats(), column % 16 < 8 ? hn::ShiftLeft<16>(pairs)
                                                   : hn::And(pairs, hn::Set(Ints(), ~0xFFFF)));
  }

  [[nodiscard]] HWY_INLINE hn::Vec<Floats> unit() const {
    return hn::Set(Floats(), table_.unit() / 65536);
  }

 private:
  NibbleTable table_;
};

// Codes of four bits also meet an input of 16-bit integers, in half the instructions. These give
// `pairs(step, first, odd)`: the even or the odd codes of the 4 × kLanes from `first` on.

struct IntegerNibblePairs : PlainCodes {
  explicit IntegerNibblePairs(const ScaledRows& /*rows*/) {}

  static HWY_INLINE hn::Vec<Shorts> pairs(const std::uint8_t* step, int first, bool odd) {
    const auto bytes = hn::PromoteTo(Shorts(), hn::LoadU(hn::Half<Bytes>(), step + first / 2));
    return odd ? hn::ShiftRight<4>(bytes) : hn::And(bytes, hn::Set(Shorts(), 15));
  }

  static float bias() { return 8; }
};

class NibblePairs : public PlainCodes {
 public:
  explicit NibblePairs(const ScaledRows& rows)
      : table_(rows, [](int place) { return place / 16 * 16 + place % 8 * 2 + place % 16 / 8; }) {}

  [[nodiscard]] HWY_INLINE hn::Vec<Shorts> pairs(const std::uint8_t* step, int first,
                                                 bool odd) const {
    return table_.numbers(step, first, odd);
  }

  [[nodiscard]] HWY_INLINE hn::Vec<Floats> unit() const { return hn::Set(Floats(), table_.unit()); }

 private:
  NibbleTable table_;
};

/// Whether these are the table's numbers, to judge by what the loops would make of each code.
template <class Codes>
bool decodes_as(const ScaledRows& rows) {
  std::array<std::uint8_t, 256 + kOverread> codes{};
  Codes own(rows);
  std::iota(codes.begin(), codes.end(), 0);
  own.start(codes.data());
  for (int first = 0; first < 256; first += kLanes) {
    const auto values =
        hn::MulSub(own.at(codes.data() + first / kStep * kStep, first % kStep / kLanes),
                   Codes::unit(), hn::Set(Floats(), Codes::bias()));
    const auto wanted = hn::LoadU(Floats(), rows.table + first);
    if (!hn::AllTrue(Floats(),
                     hn::Or(hn::Eq(values, wanted), hn::And(hn::IsNaN(values), hn::IsNaN(wanted)))))
      return false;
  }
  return true;
}
