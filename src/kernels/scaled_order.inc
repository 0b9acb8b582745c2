// Part of scaled_loops.cpp: the loop for groups in activation order.
//
// Each column has a scale of its own, which would take a slow gather. So each
// lane takes a row of the weight instead, and the scales of a column are one load.

using RowOfLane = std::array<const std::uint8_t*, kLanes>;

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

/// Writes 16 bytes of each row as [word, lane].
HWY_INLINE void transpose_words(const RowOfLane& rows, std::int64_t at, std::int32_t* words) {
  const Ints tag;
  const auto store = [&](hn::Vec<Ints> even, hn::Vec<Ints> odd, std::int32_t* to) HWY_ATTR {
    hn::Store(hn::InterleaveLower(tag, even, odd), tag, to);
    hn::Store(hn::InterleaveUpper(tag, even, odd), tag, to + kLanes);
  };
  const auto a = four_words(Bytes(), rows, 0, at);
  const auto b = four_words(Bytes(), rows, 1, at);
  const auto c = four_words(Bytes(), rows, 2, at);
  const auto d = four_words(Bytes(), rows, 3, at);
  store(hn::InterleaveLower(tag, a, c), hn::InterleaveLower(tag, b, d), words);
  store(hn::InterleaveUpper(tag, a, c), hn::InterleaveUpper(tag, b, d), words + 2 * kLanes);
}

/// The bit at which dot_lanes leaves a code of a step. Only the first code of each half of a word
/// needs a shift, and the input is divided by the power of two that the others keep.
constexpr int place_of_code(int bits, int code) { return code % (16 / bits) * bits; }

/// The product of each lane's row with one row of the input. `scales` are the bits of floats, as
/// [group, lane].
template <int kBits>
HWY_NOINLINE hn::Vec<Floats> dot_lanes(const RowOfLane data, std::int64_t length,
                                       const std::int32_t* scales, const std::uint32_t* groups,
                                       const float* input) {
  const std::uint8_t* ahead = data[0] + length / 8 * kBits * kLanes;
  alignas(32) std::array<std::int32_t, 4 * kBits * kLanes> words;
  const hn::RebindToUnsigned<Ints> tag;
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): std::array is not compiled for this target.
  hn::Vec<Floats> sums[] = {hn::Zero(Floats()), hn::Zero(Floats()), hn::Zero(Floats()),
                            hn::Zero(Floats())};
  for (std::int64_t first = 0; first < length; first += kStep) {
    // Four steps are transposed at once, since the rows may compete for the same lines of the
    // cache.
    const std::int64_t turn = first / kStep % 4;
    for (int i = 0; turn == 0 && i < kBits; ++i)
      transpose_words(data, first / 8 * kBits + 16 * i, words.data() + 4 * i * kLanes);
    for (int line = 0; line < 4 * kBits * kLanes; line += 64)
      __builtin_prefetch(ahead + first / 8 * kBits * kLanes + line, 0, 2);
    const auto word = [&](int bit) HWY_ATTR {
      return hn::BitCast(tag, hn::Load(Ints(), words.data() + (turn * kBits + bit / 32) * kLanes));
    };
    _Pragma("GCC unroll 32") for (int i = 0; i < kStep; ++i) {
      const int place = place_of_code(kBits, i);
      const int start = i * kBits - place;
      auto bits = hn::ShiftRightSame(word(start), start % 32);
      if (start / 32 != ((i + 1) * kBits - 1) / 32)
        bits = hn::Or(bits, hn::ShiftLeftSame(word(start + 32), 32 - start % 32));
      const auto code =
          hn::BitCast(Ints(), hn::And(bits, hn::Set(tag, ((1 << kBits) - 1) << place)));
      const auto scale =
          hn::BitCast(Floats(), hn::Load(Ints(), scales + std::size_t{groups[first + i]} * kLanes));
      sums[i % 4] = hn::MulAdd(hn::Mul(hn::ConvertTo(Floats(), code), scale),
                               hn::Set(Floats(), input[first + i]), sums[i % 4]);
    }
  }
  return hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3]));
}

/// Writes the results of the rows from `begin` to `end`.
template <int kBits>
void multiply_lanes(const ScaledRows& rows, const std::vector<std::uint32_t>& groups,
                    const std::vector<Pass<std::vector<float>>>& passes, std::int64_t begin,
                    std::int64_t end) {
  const SafeRows safe(rows);
  std::vector<RowScales> own(kLanes, RowScales(rows));
  Buffer<std::int32_t> scales((rows.group_count + 3) * kLanes);
  for (std::int64_t first = begin; first < end; first += kLanes) {
    RowOfLane data{};
    RowOfLane scales_of_lane{};
    for (int lane = 0; lane < kLanes; ++lane) {
      const std::int64_t row = std::min(first + lane, end - 1);
      data[lane] = safe[row];
      own[lane].read(row, 0, rows.group_count);
      scales_of_lane[lane] = reinterpret_cast<const std::uint8_t*>(own[lane].scales());
    }
    for (std::int64_t i = 0; i < rows.group_count; i += 4)
      transpose_words(scales_of_lane, 4 * i, scales.data() + i * kLanes);
    for (const auto& pass : passes) {
      std::array<float, kLanes> sums{};
      hn::StoreU(
          dot_lanes<kBits>(data, rows.length, scales.data(), groups.data(), pass.input.data()),
          Floats(), sums.data());
      for (int lane = 0; lane < kLanes && first + lane < end; ++lane)
        pass.out[first + lane] =
            (sums[lane] - pass.sums.offset(own[lane], 1 << (kBits - 1))) * rows.factor;
    }
  }
}

template <int kBits>
bool multiply_out_of_order(const ScaledRows& rows, const float* input, std::int64_t input_rows,
                           float* out, ParallelFor parallel) {
  // The other way decodes without vectors, which costs as much as many passes do.
  if (input_rows > 16 || !are_moderate(input, input_rows * rows.length)) return false;
  const std::vector<std::uint32_t> groups = groups_of_spans(rows, 1);
  std::vector<Pass<std::vector<float>>> passes;
  for (std::int64_t row = 0; row < input_rows; ++row, input += rows.length) {
    std::vector<float> divided(rows.length);
    for (std::int64_t first = 0; first < rows.length; first += kStep) {
      _Pragma("GCC unroll 32") for (int i = 0; i < kStep; ++i) divided[first + i] =
          input[first + i] / static_cast<float>(1 << place_of_code(kBits, i));
    }
    passes.push_back(
        {std::move(divided), GroupSums(rows, groups, input, 1), out + row * rows.count});
  }
  parallel(rows.count, rows_for_thread(rows.length), [&](std::int64_t begin, std::int64_t end) {
    multiply_lanes<kBits>(rows, groups, passes, begin, end);
  });
  return true;
}
