// Part of scaled_loops.cpp: the loops for groups of neighbours, compiled for each kind of code.

/// The codes of each row, followed by at least kOverread bytes. So the last rows are copies.
class SafeRows {
 public:
  explicit SafeRows(const ScaledRows& rows)
      : rows_(rows),
        first_copy_(std::max<std::int64_t>(rows.count - (kOverread - 1) / rows.row_bytes - 1, 0)),
        copies_((rows.count - first_copy_) * rows.row_bytes + kOverread) {
    std::copy(rows.data + first_copy_ * rows.row_bytes, rows.data + rows.count * rows.row_bytes,
              copies_.data());
  }

  const std::uint8_t* operator[](std::int64_t row) const {
    return row < first_copy_ ? rows_.data + row * rows_.row_bytes
                             : copies_.data() + (row - first_copy_) * rows_.row_bytes;
  }

 private:
  const ScaledRows& rows_;
  std::int64_t first_copy_;
  Buffer<std::uint8_t> copies_;
};

/// A sum may be 2^30 times its result until the unit is applied, and must not overflow.
bool are_moderate(const float* values, std::int64_t count) {
  return count <= INT32_MAX && largest_magnitude(values, static_cast<int>(count)) < 0x1p64F;
}

/// The group of each *span*, which is a run of columns that lies within one group.
std::vector<std::uint32_t> groups_of_spans(const ScaledRows& rows, int span) {
  std::vector<std::uint32_t> groups(rows.length / span);
  for (std::int64_t i = 0; i < std::ssize(groups); ++i)
    groups[i] = rows.groups != nullptr ? group_of_column(rows, i) : i * span / rows.blocks.columns;
  return groups;
}

/// The sum of each group of one row of the input, which is what a zero multiplies.
class GroupSums {
 public:
  /// The spans, which are in `groups`, each add the next `addends` of the values.
  GroupSums(const ScaledRows& rows, const std::vector<std::uint32_t>& groups, const float* values,
            int addends)
      : count_(rows.group_count), sums_(count_) {
    for (const std::uint32_t group : groups) {
      sums_[group] += std::reduce(values, values + addends);
      values += addends;
    }
  }

  /// What a row's zeros, with `bias` added to each, subtract from its product with this input.
  [[nodiscard]] HWY_INLINE float offset(const RowScales& own, float bias) const {
    const float* sums = sums_.data();
    auto partial = hn::Zero(Floats());
    std::int64_t i = 0;
    for (; i + kLanes <= count_; i += kLanes) {
      const auto zeros = hn::Add(hn::Load(Floats(), own.zeros() + i), hn::Set(Floats(), bias));
      partial = hn::MulAdd(hn::Mul(hn::Load(Floats(), own.scales() + i), zeros),
                           hn::LoadU(Floats(), sums + i), partial);
    }
    float sum = total(partial);
    for (; i < count_; ++i) sum += own.scales()[i] * (own.zeros()[i] + bias) * sums[i];
    return sum;
  }

 private:
  std::int64_t count_;
  std::vector<float> sums_;
};

/// The product of a row with one row of the input, before zeros and the factor are applied. These
/// loops are not inlined, since g++ would then keep their pointers on the stack.
template <class Codes, int kSpan>
HWY_NOINLINE float dot_row(const ScaledRows& rows, const std::uint8_t* step, Codes& codes,
                           const float* scales, const std::uint32_t* group, const float* input) {
  const std::int64_t step_bytes = kStep / 8 * rows.bits;
  auto sum = hn::Zero(Floats());
  codes.start(step);
  for (const float* end = input + rows.length; input != end; input += kStep, step += step_bytes) {
    __builtin_prefetch(step + kBytesAhead);
    _Pragma("GCC unroll 2") for (int first = 0; first < kVectors; first += kSpan / kLanes) {
      auto span = hn::Mul(codes.at(step, first), hn::LoadU(Floats(), input + first * kLanes));
      _Pragma("GCC unroll 8") for (int i = first + 1; i < first + kSpan / kLanes; ++i) span =
          hn::MulAdd(codes.at(step, i), hn::LoadU(Floats(), input + i * kLanes), span);
      sum = hn::MulAdd(span, hn::Set(Floats(), scales[*group++]), sum);
    }
  }
  return total(hn::Mul(sum, codes.unit()));
}

/// The same for codes of four bits and one term of Activations.
template <class Codes, int kSpan>
HWY_NOINLINE float dot_row(const ScaledRows& rows, const std::uint8_t* step, Codes& codes,
                           const float* scales, const std::uint32_t* group, Scaled input) {
  auto sum = hn::Zero(Floats());
  auto other_sum = sum;
  _Pragma("GCC unroll 2") for (std::int64_t i = 0; i < rows.length / kStep;
                               ++i, step += kStep / 2, input.codes += kStep) {
    __builtin_prefetch(step + kBytesAhead);
    const auto scale =
        hn::Mul(hn::Set(Floats(), scales[group[i]]), hn::Set(Floats(), input.scales[i]));
    for (int first = 0; first < kStep; first += 4 * kLanes) {
      PairSums products;
      products.add(codes.pairs(step, first, /*odd=*/false),
                   hn::Load(Shorts(), input.codes + first));
      products.add(codes.pairs(step, first, /*odd=*/true),
                   hn::Load(Shorts(), input.codes + first + 2 * kLanes));
      // Two sums take turns, so that an addition need not wait for the one before.
      const auto added = hn::MulAdd(products.as_floats(), scale, sum);
      sum = other_sum;
      other_sum = added;
    }
  }
  return total(hn::Mul(hn::Add(sum, other_sum), codes.unit()));
}

/// What one pass over the codes multiplies, and the row of the results that it adds to.
template <class Input>
struct Pass {
  Input input;
  GroupSums sums;
  float* out;
};

template <class Codes, int kSpan, class Input>
void run_passes(const ScaledRows& rows, const std::vector<std::uint32_t>& groups,
                const std::vector<Pass<Input>>& passes, ParallelFor parallel) {
  const SafeRows data(rows);
  for (const Pass<Input>& pass : passes) std::fill_n(pass.out, rows.count, 0.0F);
  parallel(rows.count, rows_for_thread(rows.length),
           [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
             Codes codes(rows);
             const bool has_offsets = rows.zeros != nullptr || codes.bias() != 0;
             RowScales own(rows);
             for (std::int64_t row = begin; row < end; ++row) {
               own.read(row, 0, rows.group_count);
               for (const Pass<Input>& pass : passes) {
                 const float sum = dot_row<Codes, kSpan>(rows, data[row], codes, own.scales(),
                                                         groups.data(), pass.input);
                 pass.out[row] +=
                     (sum - (has_offsets ? pass.sums.offset(own, codes.bias()) : 0)) * rows.factor;
               }
             }
           });
}

template <class Codes, int kSpan>
bool multiply_floats(const ScaledRows& rows, const float* input, std::int64_t input_rows,
                     float* out, ParallelFor parallel) {
  if (input_rows > 2 || !are_moderate(input, input_rows * rows.length)) return false;
  const std::vector<std::uint32_t> groups = groups_of_spans(rows, kSpan);
  std::vector<Pass<const float*>> passes;
  for (std::int64_t i = 0; i < input_rows; ++i, input += rows.length)
    passes.push_back({input, GroupSums(rows, groups, input, kSpan), out + i * rows.count});
  run_passes<Codes, kSpan>(rows, groups, passes, parallel);
  return true;
}

template <class Codes>
bool multiply_pairs(const ScaledRows& rows, const float* input, std::int64_t input_rows, float* out,
                    ParallelFor parallel) {
  Activations terms(rows.length, kStep, kLanes);
  if (input_rows > Activations::kMostUntiled || !are_moderate(input, input_rows * rows.length) ||
      !terms.assign(input, input_rows, parallel) || terms.is_tiled())
    return false;
  const std::vector<std::uint32_t> groups = groups_of_spans(rows, kStep);
  std::vector<Pass<Scaled>> passes;
  passes.reserve(terms.terms());
  for (std::int64_t i = 0; i < terms.terms(); ++i)
    passes.push_back({terms.at(i), GroupSums(rows, groups, terms.at(i).offsets, 1),
                      out + terms.row_of(i) * rows.count});
  run_passes<Codes, kStep>(rows, groups, passes, parallel);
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
