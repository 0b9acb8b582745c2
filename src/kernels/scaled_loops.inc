// Part of scaled_loops.cpp: the loops for groups of neighbours, compiled for each kind of code.

/// The codes of each row, followed by enough bytes for any loop. So the last rows are copies.
class SafeRows {
 public:
  explicit SafeRows(const ScaledRows& rows)
      : rows_(rows),
        first_copy_(std::max<std::int64_t>(rows.count - kMargin / rows.row_bytes - 1, 0)),
        copies_((rows.count - first_copy_) * rows.row_bytes + kMargin) {
    std::copy(rows.data + first_copy_ * rows.row_bytes, rows.data + rows.count * rows.row_bytes,
              copies_.data());
  }

  const std::uint8_t* operator[](std::int64_t row) const {
    return row < first_copy_ ? rows_.data + row * rows_.row_bytes
                             : copies_.data() + (row - first_copy_) * rows_.row_bytes;
  }

 private:
  static constexpr int kMargin = kStep + kOverread;

  const ScaledRows& rows_;
  std::int64_t first_copy_;
  Buffer<std::uint8_t> copies_;
};

/// A *span* is a run of columns that lies within one group. This gives the columns in each.
int span_of(const ScaledRows& rows) {
  if (rows.groups != nullptr) return 1;
  if (rows.group_count == 1 || rows.blocks.columns % kStep == 0) return kStep;
  return rows.blocks.columns % 16 == 0 ? 16 : 1;
}

/// The group of each span. Those of the padding are in the last column's.
std::vector<std::uint32_t> groups_of_spans(const ScaledRows& rows) {
  const int span = span_of(rows);
  std::vector<std::uint32_t> groups(padded_length(rows) / span);
  for (std::int64_t i = 0; i < std::ssize(groups); ++i) {
    const std::int64_t column = std::min(i * span, rows.length - 1);
    groups[i] =
        rows.groups != nullptr ? group_of_column(rows, column) : column / rows.blocks.columns;
  }
  return groups;
}

/// The sum of each group of one row of the input, which is what a zero multiplies.
class GroupSums {
 public:
  /// The spans, which are in `groups`, each add the next `addends` of the values.
  GroupSums(const ScaledRows& rows, const std::vector<std::uint32_t>& groups, const float* values,
            int addends)
      : count_(rows.group_count), sums_(count_ + kLanes) {
    for (const std::uint32_t group : groups) {
      sums_.data()[group] += std::reduce(values, values + addends);
      values += addends;
    }
  }

  /// What a row's zeros, with `bias` added to each, subtract from its product with this input.
  /// Its groups start at `start` in `own`.
  [[nodiscard]] HWY_INLINE float offset(const RowScales& own, std::int64_t start,
                                        float bias) const {
    const auto offsets = [&](std::int64_t i) HWY_ATTR {
      const auto zeros =
          hn::Add(hn::LoadU(Floats(), own.zeros() + start + i), hn::Set(Floats(), bias));
      return hn::Mul(hn::LoadU(Floats(), own.scales() + start + i), zeros);
    };
    AlternatingSum sum;
    std::int64_t i = 0;
    for (; i + kLanes < count_; i += kLanes)
      sum.add(offsets(i), hn::Load(Floats(), sums_.data() + i));
    // The scales past the end are the next row's, and may be NaNs.
    sum.add(hn::IfThenElseZero(hn::FirstN(Floats(), count_ - i), offsets(i)),
            hn::Load(Floats(), sums_.data() + i));
    return total(sum.lanes());
  }

 private:
  std::int64_t count_;
  Buffer<float> sums_;
};

/// The product of a row with one row of the input, before zeros and the factor are applied. These
/// loops are not inlined, since g++ would then keep their pointers on the stack.
template <class Codes, int kSpan>
HWY_NOINLINE float dot_row(const ScaledRows& rows, const std::uint8_t* step, Codes& codes,
                           const float* scales, const std::uint32_t* group, const float* input) {
  const std::int64_t step_bytes = kStep / 8 * rows.bits;
  AlternatingSum sum;
  const auto add_step = [&](const auto& values) HWY_ATTR {
    _Pragma("GCC unroll 2") for (int first = 0; first < kVectors; first += kSpan / kLanes) {
      auto span = hn::Mul(values(first), hn::Load(Floats(), input + first * kLanes));
      _Pragma("GCC unroll 8") for (int i = first + 1; i < first + kSpan / kLanes; ++i) span =
          hn::MulAdd(values(i), hn::Load(Floats(), input + i * kLanes), span);
      sum.add(span, hn::Set(Floats(), scales[*group++]));
    }
    input += kStep;
    step += step_bytes;
  };
  codes.start(step);
  _Pragma("GCC unroll 2") for (std::int64_t steps = rows.length / kStep; steps > 0; --steps) {
    __builtin_prefetch(step + kBytesAhead);
    add_step([&](int i) HWY_ATTR { return codes.at(step, i); });
  }
  // The codes past the end are the next row's, where a NaN would outlast the input's zeros.
  if (const int rest = static_cast<int>(rows.length % kStep); rest > 0) {
    add_step([&](int i) HWY_ATTR {
      return hn::IfThenElseZero(hn::FirstN(Floats(), std::max(rest - i * kLanes, 0)),
                                codes.at(step, i));
    });
  }
  codes.stop(step);
  return total(hn::Mul(sum.lanes(), codes.unit()));
}

/// The same for codes of four bits and one term of Activations.
template <class Codes, int kSpan>
HWY_NOINLINE float dot_row(const ScaledRows& rows, const std::uint8_t* step, Codes& codes,
                           const float* scales, const std::uint32_t* group, Scaled input) {
  constexpr int kSpans = kStep / kSpan;
  AlternatingSum sum;
  const std::int64_t spans = padded_length(rows) / kSpan;
  _Pragma("GCC unroll 2") for (std::int64_t i = 0; i < spans;
                               i += kSpans, step += kStep / 2, input.codes += kStep) {
    __builtin_prefetch(step + kBytesAhead);
    for (int first = 0; first < kStep; first += 4 * kLanes) {
      PairSums products;
      products.add(codes.pairs(step, first, /*odd=*/false),
                   hn::Load(Shorts(), input.codes + first));
      products.add(codes.pairs(step, first, /*odd=*/true),
                   hn::Load(Shorts(), input.codes + first + 2 * kLanes));
      const auto by_span = [&](float earlier, float later) HWY_ATTR {
        const auto lanes = hn::Set(Floats(), earlier);
        return kSpans == 1 ? lanes : by_half(Floats(), first, lanes, hn::Set(Floats(), later));
      };
      const std::int64_t last = i + kSpans - 1;
      sum.add(products.as_floats(), hn::Mul(by_span(scales[group[i]], scales[group[last]]),
                                            by_span(input.scales[i], input.scales[last])));
    }
  }
  return total(hn::Mul(sum.lanes(), codes.unit()));
}

/// What one pass over the codes multiplies, and the row of the results that it adds to.
template <class Input>
struct Pass {
  Input input;
  GroupSums sums;
  float* out;
};

template <class Codes, class Input>
void run_passes(const ScaledRows& rows, const std::vector<std::uint32_t>& groups,
                const std::vector<Pass<Input>>& passes, ParallelFor parallel) {
  using Dot = float (*)(const ScaledRows&, const std::uint8_t*, Codes&, const float*,
                        const std::uint32_t*, Input);
  const Dot dot = span_of(rows) == kStep ? Dot{dot_row<Codes, kStep>} : Dot{dot_row<Codes, 16>};
  const SafeRows data(rows);
  // Short rows have too few scales to fill vectors, so those of several are read together.
  const std::int64_t batch = 128 / rows.group_count + 1;
  const auto work = [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
    Codes codes(rows);
    const bool has_offsets = rows.zeros != nullptr || codes.bias() != 0;
    RowScales own(rows, batch);
    for (std::int64_t first = begin; first < end; first += batch) {
      const std::int64_t last = std::min(first + batch, end) - 1;
      own.read_rows(first, last);
      for (std::int64_t row = first; row <= last; ++row) {
        const std::int64_t start = own.place_of(row);
        for (const Pass<Input>& pass : passes) {
          const float sum =
              dot(rows, data[row], codes, own.scales() + start, groups.data(), pass.input);
          pass.out[row] +=
              (sum - (has_offsets ? pass.sums.offset(own, start, codes.bias()) : 0)) * rows.factor;
        }
      }
    }
  };
  for (const Pass<Input>& pass : passes) std::fill_n(pass.out, rows.count, 0.0F);
  parallel(rows.count, rows_for_thread(rows.length), work);
}

template <class Codes>
bool multiply_floats(const ScaledRows& rows, const float* input, std::int64_t input_rows,
                     float* out, ParallelFor parallel) {
  const std::vector<std::uint32_t> groups = groups_of_spans(rows);
  std::vector<Pass<const float*>> passes;
  for (std::int64_t i = 0; i < input_rows; ++i, input += padded_length(rows))
    passes.push_back({input, GroupSums(rows, groups, input, span_of(rows)), out + i * rows.count});
  run_passes<Codes>(rows, groups, passes, parallel);
  return true;
}

template <class Codes>
bool multiply_pairs(const ScaledRows& rows, const float* input, std::int64_t input_rows, float* out,
                    ParallelFor parallel) {
  Activations terms(padded_length(rows), span_of(rows), *vector_kernels());
  if (!terms.assign(input, input_rows, parallel) || terms.is_tiled()) return false;
  const std::vector<std::uint32_t> groups = groups_of_spans(rows);
  std::vector<Pass<Scaled>> passes;
  passes.reserve(terms.terms());
  for (std::int64_t i = 0; i < terms.terms(); ++i)
    passes.push_back({terms.at(i), GroupSums(rows, groups, terms.at(i).offsets, 1),
                      out + terms.row_of(i) * rows.count});
  run_passes<Codes>(rows, groups, passes, parallel);
  return true;
}

/// A DecodeColumns.
template <class Codes>
class VectorDecoder {
 public:
  explicit VectorDecoder(const ScaledRows& rows)
      : rows_(rows), codes_(rows), data_(rows), own_(rows) {}
  static DecodeColumns make(const ScaledRows& rows) { return VectorDecoder(rows); }

  void operator()(std::int64_t row, std::int64_t begin, std::int64_t end, float* __restrict out) {
    // A copy stays in registers, where the stores below might change a member.
    Codes codes = codes_;
    const std::int64_t size = rows_.blocks.columns;
    const std::int64_t step_bytes = kStep / 8 * rows_.bits;
    const auto factor = hn::Set(Floats(), rows_.factor);
    const auto unit = hn::Mul(codes.unit(), factor);
    const std::uint8_t* step = data_[row] + begin / kStep * step_bytes;
    std::int64_t group = begin / size;
    own_.read(row, group, (end - 1) / size + 1);
    codes.start(step);
    const float* scales = own_.scales();
    const float* zeros = own_.zeros();
    auto scale = hn::Zero(Floats());
    auto offset = scale;
    for (std::int64_t at = begin; at < end; at += kStep, step += step_bytes, out += kStep) {
      _Pragma("GCC unroll 8") for (int i = 0; i < kVectors; ++i) {
        if (i * kLanes % 16 == 0 && at + i * kLanes >= group * size) {
          scale = hn::Set(Floats(), scales[group]);
          offset =
              hn::Mul(hn::Set(Floats(), zeros[group++] + codes.bias()), hn::Mul(scale, factor));
          scale = hn::Mul(scale, unit);
        }
        hn::Store(hn::MulSub(codes.at(step, i), scale, offset), Floats(), out + i * kLanes);
      }
    }
  }

 private:
  const ScaledRows& rows_;
  Codes codes_;
  SafeRows data_;
  RowScales own_;
};
