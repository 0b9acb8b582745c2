// Part of scaled_loops.cpp: the loop for groups in activation order, and for those whose size is
// not a multiple of 16.
//
// Each column has a scale of its own, which would take a slow gather. So each lane takes a row of
// the weight instead, and the scales of a column are one load.

/// Two vectors of rows share the work of finding each column's input and scales.
constexpr int kRowsAtOnce = 2 * kLanes;

using RowOfLane = std::array<const std::uint8_t*, kRowsAtOnce>;

/// Four words of the row of lane `first`, and then those of the row four lanes on.
template <class Tag>
HWY_INLINE hn::Vec<Ints> four_words(Tag tag, const RowOfLane& rows, int first, std::int64_t at) {
  if constexpr (hn::MaxLanes(Tag()) == 16) {
    return hn::BitCast(Ints(), hn::LoadU(tag, rows[first] + at));
  } else {
    const hn::Half<Tag> half;
    return hn::BitCast(Ints(), hn::Combine(tag, hn::LoadU(half, rows[first + 4] + at),
                                           hn::LoadU(half, rows[first] + at)));
  }
}

/// Writes the bytes from `begin` to `end` of each row as [word, lane], 16 bytes at a time.
HWY_INLINE void transpose_words(const RowOfLane& rows, std::int64_t begin, std::int64_t end,
                                std::int32_t* words) {
  const Ints tag;
  const auto store = [&](hn::Vec<Ints> even, hn::Vec<Ints> odd, std::int32_t* to) HWY_ATTR {
    hn::Store(hn::InterleaveLower(tag, even, odd), tag, to);
    hn::Store(hn::InterleaveUpper(tag, even, odd), tag, to + kRowsAtOnce);
  };
  for (int lane = 0; lane < kRowsAtOnce; lane += kLanes) {
    std::int32_t* to = words + lane;
    for (std::int64_t at = begin; at < end; at += 16, to += 4 * kRowsAtOnce) {
      const auto a = four_words(Bytes(), rows, lane, at);
      const auto b = four_words(Bytes(), rows, lane + 1, at);
      const auto c = four_words(Bytes(), rows, lane + 2, at);
      const auto d = four_words(Bytes(), rows, lane + 3, at);
      store(hn::InterleaveLower(tag, a, c), hn::InterleaveLower(tag, b, d), to);
      store(hn::InterleaveUpper(tag, a, c), hn::InterleaveUpper(tag, b, d), to + 2 * kRowsAtOnce);
    }
  }
}

/// The bit at which dot_lanes leaves a code of a step. The input is divided by that power of two,
/// so one shift serves several codes. Each place takes a register for its mask.
constexpr int place_of_code(int bits, int code) {
  return bits == 8 ? code % 4 % 3 * 8 : code % (16 / bits) * bits;
}

/// The rows of the lanes.
struct LaneRows {
  RowOfLane data;
  std::int64_t length;
  std::int64_t row_bytes;
  /// The steps that earlier rows took.
  std::int64_t steps_before;

  /// Each step asks memory for a stretch of one row, and the rows take turns. Past the end of a row
  /// comes the one that its lane takes next.
  HWY_INLINE void prefetch(std::int64_t step, std::int64_t byte) const {
    const std::uint8_t* row = data[(steps_before + step) & (kRowsAtOnce - 1)];
    __builtin_prefetch(row + byte + (byte < row_bytes ? 0 : (kRowsAtOnce - 1) * row_bytes), 0, 2);
  }
};

/// Writes the product of each lane's row with one row of the input. `scales` are the bits of
/// floats, as [group, lane], and `places` says where those of each column start.
template <int kBits>
void dot_lanes(const LaneRows rows, const std::int32_t* scales, const std::uint32_t* places,
               const float* input, float* out) {
  constexpr int kColumnsAhead = 256;
  alignas(64) std::array<std::int32_t, 4 * kBits * kRowsAtOnce> words;
  const hn::RebindToUnsigned<Ints> tag;
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): std::array is not compiled for this target.
  AlternatingSum sums[2];
  for (std::int64_t first = 0; first < rows.length; first += kStep) {
    // Four steps are transposed at once, since the rows may compete for the same lines of the
    // cache.
    const std::int64_t turn = first / kStep % 4;
    if (turn == 0)
      transpose_words(rows.data, first / 8 * kBits, (first / 8 + 16) * kBits, words.data());
    const std::int32_t* own = words.data() + turn * kBits * kRowsAtOnce;
    _Pragma("GCC unroll 64") for (int both = 0; both < 2 * kStep; ++both) {
      const int i = both / 2;
      const int lane = both % 2 * kLanes;
      const auto word = [&](int bit) HWY_ATTR {
        return hn::BitCast(tag, hn::Load(Ints(), own + bit / 32 * kRowsAtOnce + lane));
      };
      if (lane == 0 && i * kBits % 32 < kBits)
        rows.prefetch(first / kStep, (first + kColumnsAhead + i * kRowsAtOnce) * kBits / 8);
      const int place = place_of_code(kBits, i);
      const int start = i * kBits - place;
      auto bits = hn::ShiftRightSame(word(start), start % 32);
      if (start / 32 != ((i + 1) * kBits - 1) / 32)
        bits = hn::Or(bits, hn::ShiftLeftSame(word(start + 32), 32 - start % 32));
      // A code that was shifted down from the top of its word needs no mask.
      if (start % 32 + kBits != 32 || place != 0)
        bits = hn::And(bits, hn::Set(tag, ((1 << kBits) - 1) << place));
      const auto scale = hn::BitCast(Floats(), hn::Load(Ints(), scales + places[first + i] + lane));
      sums[both % 2].add(hn::Mul(hn::ConvertTo(Floats(), hn::BitCast(Ints(), bits)), scale),
                         hn::Set(Floats(), input[first + i]));
    }
  }
  for (int i = 0; i < 2; ++i) hn::StoreU(sums[i].lanes(), Floats(), out + i * kLanes);
}

template <int... kLess>
constexpr auto lane_loops(std::integer_sequence<int, kLess...> /*bits less one*/) {
  return std::array{dot_lanes<kLess + 1>...};
}

/// Writes the results of the rows from `begin` to `end`.
void multiply_lanes(const ScaledRows& rows, const std::vector<std::uint32_t>& places,
                    const std::vector<Pass<std::vector<float>>>& passes, std::int64_t begin,
                    std::int64_t end) {
  static constexpr auto kLoops = lane_loops(std::make_integer_sequence<int, 8>());
  const auto bias = static_cast<float>(1 << (rows.bits - 1));
  const SafeRows safe(rows);
  RowScales own(rows, kRowsAtOnce);
  Buffer<std::int32_t> scales((rows.group_count + 3) * kRowsAtOnce);
  for (std::int64_t first = begin; first < end; first += kRowsAtOnce) {
    const std::int64_t last = std::min(first + kRowsAtOnce, end) - 1;
    own.read_rows(first, last);
    LaneRows lanes{
        {}, rows.length, rows.row_bytes, first / kRowsAtOnce * padded_length(rows) / kStep};
    RowOfLane scales_of_lane{};
    for (int lane = 0; lane < kRowsAtOnce; ++lane) {
      const std::int64_t row = std::min(first + lane, last);
      lanes.data[lane] = safe[row];
      scales_of_lane[lane] =
          reinterpret_cast<const std::uint8_t*>(own.scales() + own.place_of(row));
    }
    transpose_words(scales_of_lane, 0, 4 * rows.group_count, scales.data());
    for (const auto& pass : passes) {
      std::array<float, kRowsAtOnce> sums{};
      kLoops[rows.bits - 1](lanes, scales.data(), places.data(), pass.input.data(), sums.data());
      for (std::int64_t row = first; row <= last; ++row) {
        const float offset = pass.sums.offset(own, own.place_of(row), bias);
        pass.out[row] = (sums[row - first] - offset) * rows.factor;
      }
    }
  }
}

bool multiply_out_of_order(const ScaledRows& rows, const float* input, std::int64_t input_rows,
                           float* out, ParallelFor parallel) {
  const std::int64_t length = padded_length(rows);
  const std::vector<std::uint32_t> groups = groups_of_spans(rows);
  std::array<float, kStep> units{};
  for (int i = 0; i < kStep; ++i)
    units[i] = 1 / static_cast<float>(1 << place_of_code(rows.bits, i));
  std::vector<Pass<std::vector<float>>> passes;
  for (std::int64_t row = 0; row < input_rows; ++row, input += length) {
    std::vector<float> divided(length);
    for (std::int64_t i = 0; i < length; ++i) divided[i] = input[i] * units[i % kStep];
    passes.push_back(
        {std::move(divided), GroupSums(rows, groups, input, 1), out + row * rows.count});
  }
  std::vector<std::uint32_t> places = groups;
  for (std::uint32_t& place : places) place *= kRowsAtOnce;
  parallel(rows.count, rows_for_thread(rows.length), [&](std::int64_t begin, std::int64_t end) {
    multiply_lanes(rows, places, passes, begin, end);
  });
  return true;
}
