// Part of scaled_loops.cpp: how each kind of code becomes floats in vector registers.

constexpr int kVectors = kStep / kLanes;
/// The most bytes that a loop reads past the end of a step.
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
  /// May follow a run, with the step that would have been next.
  static void stop(const std::uint8_t* /*step*/) {}
  static HWY_INLINE hn::Vec<Floats> unit() { return hn::Set(Floats(), 1); }
  static float bias() { return 0; }
};

/// Integers with half their range added, of any width. Eight of them fill whole bytes. Each lane
/// takes the bytes that hold its code, and masks it where it lies. If they are *narrow*, of up to
/// three bits, all eight fit in a lane, so no bytes need to be picked.
template <bool kAreNarrow>
class IntegerCodes : public PlainCodes {
 public:
  explicit IntegerCodes(const ScaledRows& rows) : bits_(rows.bits) {
    for (int i = 0; i < 8; ++i) {
      const int byte = kAreNarrow ? 0 : i * bits_ / 8;
      const int place = i * bits_ - 8 * byte;
      bytes_[i] = byte | (byte + 1) << 8;
      masks_[i] = ((1 << bits_) - 1) << place;
      units_[i] = 1.0F / static_cast<float>(1 << place);
    }
  }

  [[nodiscard]] HWY_INLINE hn::Vec<Floats> at(const std::uint8_t* step, int vector) const {
    const int lane = vector * kLanes % 8;
    const std::uint8_t* eight = step + vector * kLanes / 8 * bits_;
    const auto own = kAreNarrow
                         ? hn::Set(Ints(), load<std::int32_t>(eight))
                         : hn::TableLookupBytes(hn::BitCast(Ints(), hn::LoadDup128(Bytes(), eight)),
                                                hn::LoadU(Ints(), bytes_.data() + lane));
    const auto codes =
        hn::ConvertTo(Floats(), hn::And(own, hn::LoadU(Ints(), masks_.data() + lane)));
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

/// The fnuz kinds are worth half as much as the others for the same bits. They have no infinity,
/// and their only NaN takes the place of -0.
enum class Fp8 : std::uint8_t { kE4m3, kE5m2, kE4m3Fnuz, kE5m2Fnuz };

/// Turns fp8 into fp16, which the CPU widens. e5m2 is the upper byte of an fp16 number already. The
/// seven bits of e4m3, one place lower, give its value divided by 256, even if it is subnormal.
template <Fp8 kKind>
class Fp8Codes : public PlainCodes {
 public:
  explicit Fp8Codes(const ScaledRows& /*rows*/) {}

  HWY_INLINE void start(const std::uint8_t* step) {
    for (int i = 0; step != next_ && i < kOverread; i += kStep)
      store_halves(step + i, slot(step + i));
  }

  HWY_INLINE hn::Vec<Floats> at(const std::uint8_t* step, int vector) {
    // Interleaving vectors of 32 bytes exchanges the two middle quarters.
    const int place = kLanes == 8 ? vector % 2 * 2 + vector / 2 : vector;
    const auto bits = hn::Load(hn::Rebind<std::uint16_t, Floats>(), slot(step) + place * kLanes);
    const auto values = widened(hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
    if (vector == kVectors - 1) store_halves(step + kOverread, slot(step));
    return values;
  }

  /// A run that starts where the last one stopped finds its first codes in the ring.
  void stop(const std::uint8_t* step) { next_ = step; }

  static HWY_INLINE hn::Vec<Floats> unit() {
    return hn::Set(Floats(), kKind == Fp8::kE4m3 ? 256 : kKind == Fp8::kE4m3Fnuz ? 128 : 1);
  }

 private:
  HWY_INLINE std::uint16_t* slot(const std::uint8_t* step) {
    return ring_.data() + (reinterpret_cast<std::uintptr_t>(step) & (kOverread - kStep));
  }

  /// Writes `256 × code - 128 × lowered`, which moves the bits in `lowered` one place down.
  static HWY_INLINE void store_halves(const std::uint8_t* step, std::uint16_t* halves) {
    const Bytes tag;
    for (int first = 0; first < kStep; first += 4 * kLanes) {
      const auto codes = hn::LoadU(tag, step + first);
      auto lowered = hn::And(codes, hn::Set(tag, 0x7F));
      // fp16 would take the largest exponent for infinity, so this halves the value: it takes one
      // from the exponent, or half of the bits if the result is subnormal.
      if constexpr (kKind == Fp8::kE5m2Fnuz) lowered = hn::Min(lowered, hn::Set(tag, 8));
      const auto half = hn::AverageRound(lowered, hn::Zero(tag));
      auto high = kKind == Fp8::kE5m2 ? codes : hn::Sub(codes, half);
      const auto low = kKind == Fp8::kE5m2 ? hn::Zero(tag) : hn::ShiftLeft<7>(lowered);
      // A NaN has all seven bits set, so only its half reaches the top bit of the exponent.
      if constexpr (kKind == Fp8::kE4m3) high = hn::Or(high, hn::And(half, hn::Set(tag, 0x40)));
      if constexpr (kKind == Fp8::kE4m3Fnuz || kKind == Fp8::kE5m2Fnuz)
        high = hn::Or(high, hn::VecFromMask(tag, hn::Eq(codes, hn::Set(tag, 0x80))));
      hn::Store(hn::BitCast(Words(), hn::InterleaveLower(tag, low, high)), Words(), halves + first);
      hn::Store(hn::BitCast(Words(), hn::InterleaveUpper(tag, low, high)), Words(),
                halves + first + 2 * kLanes);
    }
  }

  /// The next codes as fp16. That widens faster from memory than from a register,
  /// provided that it was stored a few steps before.
  alignas(32) std::array<std::uint16_t, kOverread> ring_{};
  const std::uint8_t* next_ = nullptr;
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
