// Part of vector_kernels.cpp: the loops over unpacked codes, which are the same for every layout.

void expand(const Scaled& row, std::int64_t spans, int span, float* values) {
  const Floats floats;
  const std::int16_t* codes = row.codes;
  for (std::int64_t s = 0; s < spans; ++s, codes += span, values += span) {
    const auto scale = hn::Set(floats, row.scales[s]);
    const auto offset = hn::Set(floats, row.offsets != nullptr ? row.offsets[s] : 0);
    for (int j = 0; j < span; j += kLanes) {
      const auto narrow = hn::LoadU(hn::Rebind<std::int16_t, Floats>(), codes + j);
      const auto code = hn::ConvertTo(floats, hn::PromoteTo(Ints(), narrow));
      hn::StoreU(hn::MulSub(scale, code, offset), floats, values + j);
    }
  }
}

/// Unrolled further, clang reorders the additions and runs out of registers.
constexpr int kUnrolledSteps = HWY_COMPILER_CLANG ? 2 : 16;

/// Eight vectors of sums fit in registers, so a step takes 8 / kTiles rows of a panel. It adds one
/// span of them, whose codes and scales start where `panel` and `input` point. Each lane belongs to
/// one row of the input, so the sums stay integers until the span ends.
template <int kTiles, int kSpan>
HWY_INLINE void add_span(const Scaled& panel, const Scaled& input, std::int64_t spans,
                         float* sums) {
  constexpr int kRows = 8 / kTiles;
  const Floats floats;
  const std::int64_t tile_codes = spans * kSpan * kLanes;
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): std::array is not compiled for this target.
  PairSums products[8];
  _Pragma("GCC unroll kUnrolledSteps") for (std::int64_t j = 0; j < kSpan; j += 2) {
    _Pragma("GCC unroll 8") for (int i = 0; i < 8; ++i) {
      const auto* pair =
          reinterpret_cast<const std::uint8_t*>(panel.codes + i / kTiles * kGroup + j);
      products[i].add(hn::BitCast(Shorts(), hn::Set(Ints(), load<std::int32_t>(pair))),
                      hn::LoadU(Shorts(), input.codes + i % kTiles * tile_codes + j * kLanes));
    }
  }
  _Pragma("GCC unroll 8") for (int i = 0; i < kRows * kTiles; ++i) {
    const std::int64_t of_row = i / kTiles * spans;
    const std::int64_t of_tile = i % kTiles * spans * kLanes;
    auto sum =
        hn::MulAdd(hn::Mul(products[i].as_floats(), hn::LoadU(floats, input.scales + of_tile)),
                   hn::Set(floats, panel.scales[of_row]), hn::LoadU(floats, sums + i * kLanes));
    if (panel.offsets != nullptr) {
      sum = hn::NegMulAdd(hn::Set(floats, panel.offsets[of_row]),
                          hn::LoadU(floats, input.offsets + of_tile), sum);
    }
    hn::StoreU(sum, floats, sums + i * kLanes);
  }
}

template <int kTiles, int kSpan>
void multiply_tiles(Scaled panel, Scaled input, std::int64_t spans, float* sums) {
  for (int i = 0; i < kPanelRows * kTiles * kLanes; ++i) sums[i] = 0;
  for (std::int64_t s = 0; s < spans; ++s) {
    const std::int64_t column = s * kSpan;
    const std::int16_t* codes =
        panel.codes + column / kGroup * kGroup * kPanelRows + column % kGroup;
    for (int row = 0; row < kPanelRows; row += 8 / kTiles) {
      const std::int64_t at = row * spans + s;
      add_span<kTiles, kSpan>(
          {codes + row * kGroup, panel.scales + at,
           panel.offsets != nullptr ? panel.offsets + at : nullptr},
          {input.codes + column * kLanes, input.scales + s * kLanes, input.offsets + s * kLanes},
          spans, sums + row * kTiles * kLanes);
    }
  }
}

void multiply_panel(const Scaled& panel, const Scaled& input, int tiles, std::int64_t spans,
                    int span, float* sums) {
  if (span == 16)
    return (tiles == 1 ? multiply_tiles<1, 16> : multiply_tiles<2, 16>)(panel, input, spans, sums);
  (tiles == 1 ? multiply_tiles<1, 32> : multiply_tiles<2, 32>)(panel, input, spans, sums);
}
