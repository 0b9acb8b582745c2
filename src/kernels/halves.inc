// Part of halves.cpp: the loops, which are compiled for each instruction set.

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
constexpr int kLanes = hn::MaxLanes(Floats());

/// A *tile* is the rows of the weight and of the input whose sums fit in registers together.
constexpr int kTileRows = 3;
constexpr int kTileInputs = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON ? 8 : 4;
/// A *panel* is the rows of the weight that meet a *chunk* of the input's columns while that is in
/// the first cache.
constexpr int kPanel = 24;
constexpr int kChunk = 4096 / kTileInputs;
/// The values in a cache line of the weight, which is one step of the loop.
constexpr int kLine = 32;

/// Asks memory for the next panel at an even pace while this one is multiplied.
struct Prefetcher {
  const char* next;
  std::int64_t step;

  HWY_INLINE void advance() {
    __builtin_prefetch(next, 0, 2);
    next += step;
  }
};

using TileRows = std::array<const std::uint16_t*, kTileRows>;

template <class Half>
HWY_INLINE hn::Vec<Floats> widened(const std::uint16_t* line, int vector) {
  const auto bits = hn::LoadU(hn::Rebind<std::uint16_t, Floats>(), line + vector * kLanes);
  const auto values = hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<Half, Floats>(), bits));
  if constexpr (HWY_TARGET == HWY_SSE4 && std::is_same_v<Half, hwy::float16_t>) {
    // Without an instruction for it, Highway takes infinities and NaNs for numbers from 2^16 on.
    const auto is_special = hn::Gt(hn::Abs(values), hn::Set(Floats(), 65504));
    return hn::Or(values, hn::IfThenElseZero(is_special, hn::Set(Floats(), INFINITY)));
  }
  return values;
}

/// Adds some lines of a tile to `sums`, which are [input, row of the panel, lane]. The input is
/// [line, input, kLine].
template <class Half, int kInputs>
void add_tile(const TileRows& tile, const float* input, std::int64_t lines, float* sums,
              Prefetcher& prefetcher) {
  const TileRows rows = tile;
  Prefetcher ahead = prefetcher;
  // NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not compiled for this target.
  hn::Vec<Floats> own[kInputs * kTileRows];
  hn::Vec<Floats> weights[kTileRows];
  // NOLINTEND(modernize-avoid-c-arrays)
  const auto place = [&](int i) {
    return sums + (i / kTileRows * kPanel + i % kTileRows) * kLanes;
  };
  _Pragma("GCC unroll 24") for (int i = 0; i < kInputs * kTileRows; ++i) own[i] =
      hn::Load(Floats(), place(i));
  for (std::int64_t at = 0; at < lines * kLine; at += kLine, input += kInputs * kLine) {
    _Pragma("GCC unroll 8") for (int vector = 0; vector < kLine / kLanes; ++vector) {
      _Pragma("GCC unroll 3") for (int row = 0; row < kTileRows; ++row) {
        if (vector == 0) ahead.advance();
        weights[row] = widened<Half>(rows[row] + at, vector);
      }
      _Pragma("GCC unroll 24") for (int i = 0; i < kInputs * kTileRows; ++i) {
        const auto values = hn::Load(Floats(), input + i / kTileRows * kLine + vector * kLanes);
        own[i] = hn::MulAdd(weights[i % kTileRows], values, own[i]);
      }
    }
  }
  _Pragma("GCC unroll 24") for (int i = 0; i < kInputs * kTileRows; ++i)
      hn::Store(own[i], Floats(), place(i));
  prefetcher = ahead;
}

template <class Half, int... kLess>
constexpr auto tile_loops(std::integer_sequence<int, kLess...> /*inputs less one*/) {
  return std::array{add_tile<Half, kLess + 1>...};
}

/// Up to kTileInputs rows of the input, with zeros up to the end of their last line.
struct InputTile {
  std::int64_t first;
  std::int64_t rows;
  /// As [line, row, kLine].
  const float* values;
};

/// Adds the lines from `begin` to `end` of a panel whose rows start at `data`.
template <class Half>
void add_lines(const std::uint16_t* data, std::int64_t rows, std::int64_t stride,
               const std::vector<InputTile>& inputs, std::int64_t begin, std::int64_t end,
               float* sums, Prefetcher& ahead) {
  static constexpr auto kLoops = tile_loops<Half>(std::make_integer_sequence<int, kTileInputs>());
  for (const InputTile& input : inputs) {
    for (std::int64_t row = 0; row < rows; row += kTileRows) {
      TileRows tile{};
      for (int i = 0; i < kTileRows; ++i) tile[i] = data + std::min(row + i, rows - 1) * stride;
      kLoops[input.rows - 1](tile, input.values + begin * input.rows * kLine, end - begin,
                             sums + (input.first * kPanel + row) * kLanes, ahead);
    }
  }
}

template <class Half>
void multiply_panels(const HalfRows& rows, const std::vector<InputTile>& inputs, std::int64_t begin,
                     std::int64_t end, float* out) {
  const std::int64_t input_rows = inputs.back().first + inputs.back().rows;
  const std::int64_t lines = rows.length / kLine;
  const std::int64_t chunk = kChunk / kLine;
  // With less arithmetic to hide it behind, memory is fastest when it is read nearly in order.
  const std::int64_t height = std::min<std::int64_t>(kTileRows * input_rows, kPanel);
  Buffer<float> sums(input_rows * kPanel * kLanes);
  std::array<std::uint16_t, kPanel * kLine> ends{};
  for (std::int64_t first = begin; first < end; first += height) {
    const std::int64_t count = std::min(height, end - first);
    const std::uint16_t* data = rows.data + first * rows.length;
    Prefetcher ahead{reinterpret_cast<const char*>(data + count * rows.length),
                     64 / std::ssize(inputs)};
    std::fill_n(sums.data(), input_rows * kPanel * kLanes, 0.0F);
    for (std::int64_t line = 0; line < lines; line += chunk) {
      add_lines<Half>(data + line * kLine, count, rows.length, inputs, line,
                      std::min(line + chunk, lines), sums.data(), ahead);
    }
    if (const std::int64_t rest = rows.length % kLine; rest > 0) {
      for (std::int64_t row = 0; row < count; ++row)
        std::copy_n(data + (row + 1) * rows.length - rest, rest, ends.data() + row * kLine);
      add_lines<Half>(ends.data(), count, kLine, inputs, lines, lines + 1, sums.data(), ahead);
    }
    for (std::int64_t i = 0; i < input_rows; ++i) {
      for (std::int64_t row = 0; row < count; ++row) {
        const auto sum = hn::Load(Floats(), sums.data() + (i * kPanel + row) * kLanes);
        out[i * rows.count + first + row] = hn::GetLane(hn::SumOfLanes(Floats(), sum));
      }
    }
  }
}

bool multiply_halves(const HalfRows& rows, const float* input, std::int64_t input_rows, float* out,
                     ParallelFor parallel) {
  const std::int64_t padded = (rows.length + kLine - 1) / kLine * kLine;
  Buffer<float> values(input_rows * padded);
  std::vector<InputTile> inputs;
  const std::int64_t tiles = (input_rows + kTileInputs - 1) / kTileInputs;
  for (std::int64_t tile = 0; tile < tiles; ++tile) {
    const std::int64_t first = input_rows * tile / tiles;
    const std::int64_t count = input_rows * (tile + 1) / tiles - first;
    float* to = values.data() + first * padded;
    inputs.push_back({first, count, to});
    for (std::int64_t at = 0; at < rows.length; at += kLine) {
      for (std::int64_t i = first; i < first + count; ++i, to += kLine)
        std::copy_n(input + i * rows.length + at, std::min<std::int64_t>(kLine, rows.length - at),
                    to);
    }
  }
  const auto loop = rows.type == FloatType::kHalf ? multiply_panels<hwy::float16_t>
                                                  : multiply_panels<hwy::bfloat16_t>;
  parallel(rows.count, rows_for_thread(rows.length),
           [&](std::int64_t begin, std::int64_t end) { loop(rows, inputs, begin, end, out); });
  return true;
}
