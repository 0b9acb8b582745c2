// Part of vector_kernels.cpp: the loops that turn a row of the input into integers.

void measure(const float* values, std::int64_t spans, int span, float* largest) {
  for (std::int64_t s = 0; s < spans; ++s, values += span) {
    // As integers, a NaN is above everything.
    auto most = hn::Zero(Ints());
    for (int j = 0; j < span; j += kLanes)
      most = hn::Max(most, hn::BitCast(Ints(), hn::Abs(hn::LoadU(Floats(), values + j))));
    largest[s] = hn::GetLane(hn::BitCast(Floats(), hn::MaxOfLanes(Ints(), most)));
  }
}

void round_spans(const float* values, std::int64_t spans, int span, std::int16_t* codes,
                 float* scales, float* sums) {
  constexpr float kLargestCode = 32767;
  const hn::Rebind<std::int16_t, Floats> narrow;
  measure(values, spans, span, scales);
  for (std::int64_t s = 0; s < spans; ++s, values += span, codes += span) {
    scales[s] = std::max(scales[s] / kLargestCode, 0x1p-126F);
    const auto inverse = hn::Set(Floats(), 1 / scales[s]);
    auto sum = hn::Zero(Ints());
    for (int j = 0; j < span; j += kLanes) {
      const auto nearest = hn::NearestInt(hn::Mul(hn::LoadU(Floats(), values + j), inverse));
      hn::StoreU(hn::DemoteTo(narrow, nearest), narrow, codes + j);
      sum = hn::Add(sum, nearest);
    }
    sums[s] = scales[s] * static_cast<float>(hn::GetLane(hn::SumOfLanes(Ints(), sum)));
  }
}

void put_evens_first(std::int16_t* codes, std::int64_t count) {
  const Shorts tag;
  for (std::int16_t* at = codes; at < codes + count; at += 4 * kLanes) {
    const auto earlier = hn::LoadU(tag, at);
    const auto later = hn::LoadU(tag, at + 2 * kLanes);
    hn::StoreU(hn::ConcatEven(tag, later, earlier), tag, at);
    hn::StoreU(hn::ConcatOdd(tag, later, earlier), tag, at + 2 * kLanes);
  }
}
