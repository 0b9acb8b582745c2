// Part of tiles.cpp: the loops, which are compiled for each instruction set.

/// A *tile* is the rows of the weight and of the input whose sums fit in registers together.
constexpr int kTileRows = 3;
constexpr int kTileInputs = kLanes == 16 || HWY_TARGET == HWY_NEON ? 8 : 4;
/// A *panel* is the rows of the weight that meet a *chunk* of the input's columns while that is in
/// the first cache.
constexpr int kPanel = 24;
template <class Input>
constexpr int kChunk = 16384 / sizeof(Input) / kTileInputs;
/// The values in a cache line of a 16-bit weight, which is one step of the loop.
constexpr int kLine = 32;

/// Whether one instruction multiplies pairs of bf16, which is twice the rate of fp32.
#if HWY_NATIVE_DOT_BF16
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif

/// Asks memory for the next panel at an even pace while this one is multiplied.
struct Prefetcher {
  const std::uint8_t* next;
  std::int64_t step;

  HWY_INLINE void advance() {
    __builtin_prefetch(next, 0, 2);
    next += step;
  }
};

template <class Float>
using TileRows = std::array<const Float*, kTileRows>;

/// One vector of the line at `from`. Interleaving with zeros widens bf16 in one instruction, but it
/// deals the columns out to two vectors, four at a time.
template <class Float>
HWY_INLINE hn::Vec<Floats> load_floats(const Float* from, int vector, hn::Vec<Words> zeros) {
  if constexpr (std::is_same_v<Float, float>) {
    return hn::LoadU(Floats(), from + vector * kLanes);
  } else if constexpr (std::is_same_v<Float, hwy::float16_t>) {
    return widened(hn::LoadU(hn::Rebind<Float, Floats>(), from + vector * kLanes));
  } else {
    const auto both =
        hn::LoadU(Words(), reinterpret_cast<const std::uint16_t*>(from) + vector / 2 * 2 * kLanes);
    return hn::BitCast(Floats(), vector % 2 == 0 ? hn::InterleaveLower(Words(), zeros, both)
                                                 : hn::InterleaveUpper(Words(), zeros, both));
  }
}

/// Copies up to one line of the input, in the order that load_floats gives a weight of this type.
void copy_line(const float* from, std::int64_t count, FloatType type, float* to) {
  _Pragma("GCC unroll 8") for (int column = 0; column < kLine; column += 4) {
    const int within = column % (2 * kLanes);
    const int dealt = column - within + within / 4 % 2 * kLanes + within / 8 * 4;
    float* place = to + (type == FloatType::kBFloat16 ? dealt : column);
    if (column + 4 > count) return (void)std::copy(from + column, from + count, place);
    std::memcpy(place, from + column, 4 * sizeof(float));
  }
}

/// The same for an input that holds only bf16 numbers.
template <class Input>
void copy_line(const float* from, std::int64_t count, FloatType /*type*/, Input* to) {
  auto* bits = reinterpret_cast<std::uint16_t*>(to);
  for (std::int64_t column = 0; column < std::min<std::int64_t>(count, kLine); ++column)
    bits[column] = std::bit_cast<std::uint32_t>(from[column]) >> 16;
}

/// Adds some lines of a tile to `sums`, which are [input, row of the panel, lane]. The input is
/// [line, input, kLine].
template <class Float, class Input, int kInputs>
void add_tile(const TileRows<Float>& tile, const Input* input, std::int64_t lines, float* sums,
              Prefetcher& prefetcher) {
  using Inputs = hn::Repartition<Input, Floats>;
  constexpr bool kInPairs = !std::is_same_v<Input, float>;
  constexpr int kWidth = hn::MaxLanes(Inputs());
  const TileRows<Float> rows = tile;
  Prefetcher ahead = prefetcher;
  // NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not compiled for this target.
  hn::Vec<Floats> own[kInputs * kTileRows];
  hn::Vec<Inputs> weights[kTileRows];
  // NOLINTEND(modernize-avoid-c-arrays)
  const auto place = [&](int i) {
    return sums + (i / kTileRows * kPanel + i % kTileRows) * kLanes;
  };
  _Pragma("GCC unroll 24") for (int i = 0; i < kInputs * kTileRows; ++i) own[i] =
      hn::Load(Floats(), place(i));
  for (std::int64_t at = 0; at < lines * kLine; at += kLine, input += kInputs * kLine) {
    _Pragma("GCC unroll 8") for (int vector = 0; vector < kLine / kWidth; ++vector) {
      [[maybe_unused]] auto zeros = hn::Zero(Words());
#if HWY_TARGET == HWY_AVX2
      // No register is free to keep the zeros or the loaded lines in, though a compiler would try.
      if constexpr (std::is_same_v<Float, hwy::bfloat16_t>)
        asm volatile("" : "+x"(zeros.raw) : : "memory");
#endif
      _Pragma("GCC unroll 3") for (int row = 0; row < kTileRows; ++row) {
        if (vector == 0) ahead.advance();
        if constexpr (kInPairs) {
          weights[row] = hn::LoadU(Inputs(), rows[row] + at + vector * kWidth);
        } else {
          weights[row] = load_floats(rows[row] + at, vector, zeros);
        }
      }
      _Pragma("GCC unroll 24") for (int i = 0; i < kInputs * kTileRows; ++i) {
        const auto values = hn::Load(Inputs(), input + i / kTileRows * kLine + vector * kWidth);
        if constexpr (kInPairs) {
          auto unused = hn::Zero(Floats());
          own[i] = hn::ReorderWidenMulAccumulate(Floats(), weights[i % kTileRows], values, own[i],
                                                 unused);
        } else {
          own[i] = hn::MulAdd(weights[i % kTileRows], values, own[i]);
        }
      }
    }
  }
  _Pragma("GCC unroll 24") for (int i = 0; i < kInputs * kTileRows; ++i)
      hn::Store(own[i], Floats(), place(i));
  prefetcher = ahead;
}

template <class Float, class Input, int... kLess>
constexpr auto tile_loops(std::integer_sequence<int, kLess...> /*inputs less one*/) {
  return std::array{add_tile<Float, Input, kLess + 1>...};
}

/// Up to kTileInputs rows of the input, with zeros up to the end of their last line.
template <class Input>
struct InputTile {
  std::int64_t first;
  std::int64_t rows;
  /// As [line, row, kLine].
  Input* values;
};

/// One thread's work on the panels of a weight.
template <class Float, class Input>
class PanelProduct {
 public:
  PanelProduct(const FloatRows& rows, const std::vector<InputTile<Input>>& inputs)
      : rows_(rows),
        inputs_(inputs),
        input_rows_(inputs.back().first + inputs.back().rows),
        // With less arithmetic to hide it behind, memory is fastest when it is read nearly in
        // order. Half a panel leaves room in the second cache for the next and for the input.
        height_(std::min<std::int64_t>(kTileRows * input_rows_,
                                       input_rows_ <= 12 ? kPanel / 2 : kPanel)),
        decode_(kDecodes ? rows.make_decoder() : nullptr),
        copies_(kDecodes || rows.length % kLine != 0 ? height_ * kCopyStride : 0),
        sums_(input_rows_ * kPanel * kLanes) {}

  void multiply(std::int64_t begin, std::int64_t end, float* out) {
    if (!kDecodes && input_rows_ <= 2 && rows_.length % kLine == 0)
      return multiply_in_runs(begin, end, out);
    for (std::int64_t first = begin; first < end; first += height_) {
      const std::int64_t count = std::min(height_, end - first);
      ahead_ = {rows_.data + (first + count) * rows_.row_bytes,
                rows_.row_bytes * kLine / (rows_.length * std::ssize(inputs_))};
      for (std::int64_t column = 0; column < rows_.length; column += kChunk<Input>)
        add_chunk(first, count, column,
                  std::min<std::int64_t>(kChunk<Input>, rows_.length - column));
      take_sums(count, [&](std::int64_t row) { return out + first + row; });
    }
  }

 private:
  static constexpr bool kDecodes = std::is_same_v<Float, float>;
  /// Rows that are a power of two apart would compete for the same lines of the cache.
  static constexpr std::int64_t kCopyStride = kChunk<Input> + kLine;
  static constexpr auto kLoops =
      tile_loops<Float, Input>(std::make_integer_sequence<int, kTileInputs>());

  /// Memory is the limit for one or two inputs, and is fastest for long runs that are read in
  /// order. So each row of a tile works through its own third of the range.
  void multiply_in_runs(std::int64_t begin, std::int64_t end, float* out) {
    const std::int64_t run = (end - begin + kTileRows - 1) / kTileRows;
    const auto* data = reinterpret_cast<const Float*>(rows_.data);
    ahead_ = {rows_.data, 0};
    for (std::int64_t first = begin; first < begin + run; ++first) {
      const auto index = [&](std::int64_t row) { return std::min(first + row * run, end - 1); };
      TileRows<Float> tile{};
      for (int row = 0; row < kTileRows; ++row) tile[row] = data + index(row) * rows_.length;
      kLoops[input_rows_ - 1](tile, inputs_[0].values, rows_.length / kLine, sums_.data(), ahead_);
      take_sums(kTileRows, [&](std::int64_t row) { return out + index(row); });
    }
  }

  /// Writes the results of a panel's rows, and leaves their sums at zero. `place_of` gives where a
  /// row's result for the first input goes.
  template <class PlaceOf>
  void take_sums(std::int64_t count, const PlaceOf& place_of) {
    for (std::int64_t i = 0; i < input_rows_; ++i) {
      for (std::int64_t row = 0; row < count; ++row) {
        float* sums = sums_.data() + (i * kPanel + row) * kLanes;
        place_of(row)[i * rows_.count] = total(hn::Load(Floats(), sums));
        hn::Store(hn::Zero(Floats()), Floats(), sums);
      }
    }
  }

  void add_chunk(std::int64_t first, std::int64_t count, std::int64_t column, std::int64_t width) {
    const std::int64_t lines = (width + kLine - 1) / kLine;
    const Float* data = reinterpret_cast<const Float*>(rows_.data) + first * rows_.length + column;
    std::int64_t stride = rows_.length;
    if (kDecodes || width % kLine != 0) {
      for (std::int64_t row = 0; row < count; ++row) {
        Float* copy = copies_.data() + row * kCopyStride;
        if constexpr (kDecodes) {
          decode_(first + row, column, column + width, copy);
        } else {
          std::copy_n(data + row * stride, width, copy);
        }
        std::fill(copy + width, copy + lines * kLine, Float());
      }
      data = copies_.data();
      stride = kCopyStride;
    }
    for (const InputTile<Input>& input : inputs_) {
      for (std::int64_t row = 0; row < count; row += kTileRows) {
        TileRows<Float> tile{};
        for (int i = 0; i < kTileRows; ++i) tile[i] = data + std::min(row + i, count - 1) * stride;
        kLoops[input.rows - 1](tile, input.values + column * input.rows, lines,
                               sums_.data() + (input.first * kPanel + row) * kLanes, ahead_);
      }
    }
  }

  const FloatRows& rows_;
  const std::vector<InputTile<Input>>& inputs_;
  std::int64_t input_rows_;
  std::int64_t height_;
  DecodeColumns decode_;
  /// A chunk that is decoded, or whose last line needs zeros at its end.
  Buffer<Float> copies_;
  Buffer<float> sums_;
  Prefetcher ahead_{};
};

template <class Float, class Input>
void multiply_panels(const FloatRows& rows, const float* input, std::int64_t input_rows, float* out,
                     ParallelFor parallel) {
  const std::int64_t padded = (rows.length + kLine - 1) / kLine * kLine;
  Buffer<Input> values(input_rows * padded);
  std::vector<InputTile<Input>> inputs;
  const std::int64_t tiles = (input_rows + kTileInputs - 1) / kTileInputs;
  for (std::int64_t tile = 0; tile < tiles; ++tile) {
    const std::int64_t first = input_rows * tile / tiles;
    const std::int64_t count = input_rows * (tile + 1) / tiles - first;
    inputs.push_back({first, count, values.data() + first * padded});
  }
  parallel(tiles, 2, [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
    for (std::int64_t tile = begin; tile < end; ++tile) {
      auto [first, count, to] = inputs[tile];
      for (std::int64_t at = 0; at < rows.length; at += kLine) {
        for (std::int64_t i = first; i < first + count; ++i, to += kLine)
          copy_line(input + i * rows.length + at, rows.length - at, rows.type, to);
      }
    }
  });
  parallel(rows.count, rows_for_thread(rows.length), [&](std::int64_t begin, std::int64_t end) {
    PanelProduct<Float, Input>(rows, inputs).multiply(begin, end, out);
  });
}

bool beats_libtorch(FloatType type, std::int64_t input_rows) {
  // LibTorch rearranges the weight for the same instruction, which pays for many rows.
  if (kHasPairs) return type == FloatType::kHalf || input_rows <= 64;
  // With AVX-512 or NEON, a CPU may have instructions that only LibTorch uses, such as AMX.
  return input_rows <= 16 || (kLanes < 16 && HWY_TARGET != HWY_NEON);
}

bool multiply_tiles(const FloatRows& rows, const float* input, std::int64_t input_rows, float* out,
                    ParallelFor parallel) {
  using BFloat = hwy::bfloat16_t;
  const auto product = rows.type == FloatType::kFloat  ? multiply_panels<float, float>
                       : rows.type == FloatType::kHalf ? multiply_panels<hwy::float16_t, float>
                       : rows.types_match
                           ? multiply_panels<BFloat, std::conditional_t<kHasPairs, BFloat, float>>
                           : multiply_panels<BFloat, float>;
  product(rows, input, input_rows, out, parallel);
  return true;
}
