#include "weight/scaled_codec.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>

#include <bit>
#include <cmath>

#include "bigtorch/detail/weight/decoded_source.h"
#include "kernels/fused.h"
#include "weight/cpu_kernels.h"

namespace bigtorch::detail {
namespace {

const std::vector<float>& powers_of_two() {
  static const std::vector<float> powers = [] {
    std::vector<float> result(256);
    for (int i = 0; i < 256; ++i) result[i] = std::ldexp(1.0F, i - 127);
    return result;
  }();
  return powers;
}

at::Tensor look_up_codes(const std::vector<float>& table, const at::Tensor& codes) {
  const at::Tensor numbers = at::tensor(table, at::kFloat).to(codes.device());
  return numbers.index_select(0, codes.to(at::kInt).flatten()).view(codes.sizes());
}

/// A matrix on the CPU, whose rows any thread may read as floats without calling LibTorch.
class FloatRows {
 public:
  /// A matrix of bytes goes through `table`.
  FloatRows(const at::Tensor& matrix, const float* table)
      : data_(matrix.const_data_ptr()),
        dtype_(matrix.scalar_type()),
        length_(matrix.size(1)),
        table_(table) {}

  void read(std::int64_t row, float* out) const {
    if (dtype_ == at::kFloat) {
      std::copy_n(start<float>(row), length_, out);
    } else if (dtype_ == at::kHalf) {
      kernels::widen_halves(start<std::uint16_t>(row), length_, out);
    } else if (dtype_ == at::kBFloat16) {
      std::copy_n(start<at::BFloat16>(row), length_, out);
    } else {
      for (std::int64_t i = 0; i < length_; ++i) out[i] = table_[start<std::uint8_t>(row)[i]];
    }
  }

 private:
  template <class T>
  [[nodiscard]] const T* start(std::int64_t row) const {
    return static_cast<const T*>(data_) + row * length_;
  }

  const void* data_;
  at::ScalarType dtype_;
  std::int64_t length_;
  const float* table_;
};

/// Signed bytes that count in steps of `unit`.
struct IntegerTerm {
  kernels::CodeTable table{};
  float unit = 1;
};

/// A table as a sum of those that the integer kernels take, or none. Whole numbers and halves need
/// one term. NF4 needs a second for what the first rounds off, which leaves 2e-5 of its largest.
std::vector<IntegerTerm> integer_terms(std::vector<float> table) {
  bool is_int8 = table.size() == 256;
  bool is_halves = true;
  float largest = 0;
  for (std::size_t code = 0; code < table.size(); ++code) {
    if (!std::isfinite(table[code])) return {};
    is_int8 = is_int8 && table[code] == static_cast<float>(static_cast<std::int8_t>(code));
    is_halves = is_halves && 2 * table[code] == std::round(2 * table[code]);
    largest = std::max(largest, std::abs(table[code]));
  }
  if (is_int8) return {IntegerTerm()};
  if (table.size() != 16 || !std::isnormal(largest / 127 / 254)) return {};
  std::vector<IntegerTerm> terms{{.unit = largest / 127}, {.unit = largest / 127 / 254}};
  if (is_halves && largest < 64) terms = {{.unit = 0.5}};
  for (IntegerTerm& term : terms) {
    for (std::size_t code = 0; code < table.size(); ++code) {
      const float steps = std::round(table[code] / term.unit);
      table[code] -= steps * term.unit;
      const auto byte = static_cast<std::uint8_t>(static_cast<int>(steps));
      (code < 8 ? term.table.low : term.table.high) |= std::uint64_t{byte} << code % 8 * 8;
    }
  }
  return terms;
}

/// Its parts are the codes and the scales, then the zeros and the groups if it has them.
class ScaledCodec final : public Codec {
 public:
  explicit ScaledCodec(const ScaledWeight& weight)
      : layout_(weight.layout),
        bits_(std::countr_zero(layout_.table.size())),
        has_zeros_(weight.zeros.has_value()),
        has_groups_(weight.groups.has_value()),
        terms_(has_groups_ ? std::vector<IntegerTerm>() : integer_terms(layout_.table)) {}

  [[nodiscard]] std::string_view format() const override { return layout_.format; }

  [[nodiscard]] bool rows_stand_alone() const override {
    return layout_.blocks.rows == 1 && !has_groups_;
  }

  [[nodiscard]] RowRange rows_needed(std::size_t part, RowRange rows) const override {
    if (part == 0) return rows;
    if (rows.size() <= 0) return {};
    if (part == (has_zeros_ ? 3 : 2)) return {0, 1};
    return {block_row(rows.begin), block_row(rows.end - 1) + 1};
  }

  void decode(const StoredRows& stored, const at::Tensor& out) const override {
    if (out.is_cpu() && out.scalar_type() == at::kFloat)
      return kernels::decode(rows_of(stored), out.data_ptr<float>(), on_torch_threads);
    const std::int64_t step = (1 << 18) / out.size(1) + 1;
    for (std::int64_t begin = stored.rows.begin; begin < stored.rows.end; begin += step) {
      const StoredRows some = narrow(stored, {begin, std::min(begin + step, stored.rows.end)});
      const at::Tensor values = out.is_cpu() ? values_on_cpu(some) : values_by_ops(some);
      check_cast(values, out.scalar_type(), "a weight in " + layout_.format);
      out.narrow(0, begin - stored.rows.begin, some.rows.size()).copy_(values);
    }
  }

  [[nodiscard]] at::Tensor multiply(const at::Tensor& input,
                                    const StoredRows& stored) const override {
    if (!input.is_cpu()) return {};
    const kernels::ScaledRows rows = rows_of(stored);
    // The integer kernels unpack a row once, which pays only if it meets several rows of input.
    if (input.size(0) <= 4 && kernels::has_fused_product(rows)) return multiply_on_cpu(input, rows);
    const at::Tensor result = multiply_as_integers(input, rows);
    return result.defined() ? result : multiply_on_cpu(input, rows);
  }

 private:
  /// Undefined if the integer kernels do not serve.
  [[nodiscard]] at::Tensor multiply_as_integers(const at::Tensor& input,
                                                const kernels::ScaledRows& rows) const {
    const at::ScalarType dtype = input.scalar_type();
    if (terms_.empty() || rows.row_bytes * 8 != rows.length * bits_ ||
        (dtype != at::kFloat && dtype != at::kBFloat16 && dtype != at::kHalf))
      return {};
    at::Tensor values = input.to(at::kFloat);
    if (rows.high_nibble_first) values = values.unflatten(1, {-1, 2}).flip(2).flatten(1);
    at::Tensor sum;
    for (const IntegerTerm& term : terms_) {
      // The zeros are subtracted once.
      const float share_of_zeros = sum.defined() ? 0 : rows.factor;
      const auto read_scales = [&](std::int64_t row, float* scales, float* offsets) {
        rows.read_scales(row, scales, offsets);
        for (std::int64_t group = 0; group < rows.group_count; ++group) {
          offsets[group] *= scales[group] * share_of_zeros;
          scales[group] *= term.unit * rows.factor;
        }
      };
      const at::Tensor part =
          multiply_on_cpu(values, kernels::GroupedRows{bits_, term.table, rows.data, rows.count,
                                                       rows.length, rows.group_size, read_scales});
      if (!part.defined()) return {};
      sum = sum.defined() ? sum.add_(part) : part;
    }
    return sum.to(dtype);
  }

  [[nodiscard]] std::int64_t block_row(std::int64_t row) const {
    const ScaleBlocks& blocks = layout_.blocks;
    if (blocks.rows == 1) return row;
    return row / blocks.matrix_rows * divide_up(blocks.matrix_rows, blocks.rows) +
           row % blocks.matrix_rows / blocks.rows;
  }

  [[nodiscard]] kernels::ScaledRows rows_of(const StoredRows& stored) const {
    const FloatRows scales(stored.parts[1], powers_of_two().data());
    const FloatRows zeros(stored.parts[has_zeros_ ? 2 : 1], layout_.table.data());
    const std::int64_t count = stored.parts[1].size(1);
    const std::int64_t first = stored.rows.begin;
    return {.bits = bits_,
            .high_nibble_first = layout_.high_nibble_first,
            .table = layout_.table.data(),
            .data = static_cast<const std::uint8_t*>(stored.parts[0].const_data_ptr()),
            .count = stored.rows.size(),
            .length = layout_.sizes.back(),
            .row_bytes = stored.parts[0].size(1) * stored.parts[0].element_size(),
            .group_size = layout_.blocks.columns,
            .group_count = count,
            .groups = has_groups_ ? stored.parts.back().const_data_ptr<std::int32_t>() : nullptr,
            .factor = layout_.factor,
            .read_scales = [=, this](std::int64_t row, float* row_scales, float* row_zeros) {
              const std::int64_t index = block_row(first + row) - block_row(first);
              scales.read(index, row_scales);
              if (has_zeros_) return zeros.read(index, row_zeros);
              std::fill_n(row_zeros, count, 0.0F);
            }};
  }

  [[nodiscard]] at::Tensor values_on_cpu(const StoredRows& stored) const {
    at::Tensor values = at::empty({stored.rows.size(), layout_.sizes.back()}, at::kFloat);
    decode(stored, values);
    return values;
  }

  /// LibTorch's own ops serve any accelerator.
  [[nodiscard]] at::Tensor values_by_ops(const StoredRows& stored) const {
    const std::int64_t length = layout_.sizes.back();
    const c10::Device device = stored.parts[0].device();
    std::vector<std::int64_t> numbers;
    for (std::int64_t row = stored.rows.begin; row < stored.rows.end; ++row)
      numbers.push_back(block_row(row) - block_row(stored.rows.begin));
    const at::Tensor rows = at::tensor(numbers, at::kLong).to(device);
    const at::Tensor columns =
        has_groups_ ? stored.parts.back()[0]
                    : at::arange(length, rows.options()).floor_divide(layout_.blocks.columns);
    const auto for_each_value = [&](const at::Tensor& part, const std::vector<float>& table) {
      const at::Tensor floats =
          part.scalar_type() == at::kByte ? look_up_codes(table, part) : part.to(at::kFloat);
      return floats.index_select(0, rows).index_select(1, columns);
    };
    const at::Tensor values = look_up_codes(
        layout_.table, unpack_codes(stored.parts[0], bits_, length, layout_.high_nibble_first));
    if (has_zeros_) values.sub_(for_each_value(stored.parts[2], layout_.table));
    return values.mul_(for_each_value(stored.parts[1], powers_of_two())).mul_(layout_.factor);
  }

  ScaledLayout layout_;
  int bits_;
  bool has_zeros_;
  bool has_groups_;
  std::vector<IntegerTerm> terms_;
};

}  // namespace

LazyTensor decoded(const ScaledWeight& weight, const std::string& name) {
  StoredWeight stored{.sizes = weight.layout.sizes,
                      .row_length = weight.layout.sizes.back(),
                      .codec = std::make_shared<ScaledCodec>(weight),
                      .is_transposed = weight.layout.is_transposed};
  if (stored.is_transposed) std::swap(stored.sizes.back(), stored.sizes[stored.sizes.size() - 2]);
  for (const auto& part :
       {std::optional(weight.codes), std::optional(weight.scales), weight.zeros, weight.groups}) {
    if (part) stored.parts.push_back({*part, part->scalar_type()});
  }
  return values_of(stored, name).source;
}

at::Tensor unpack_codes(const at::Tensor& matrix, int bits, std::int64_t count,
                        bool high_nibble_first) {
  const at::Tensor bytes = matrix.flatten().view(at::kByte).view({matrix.size(0), -1}).to(at::kInt);
  if (bits == 8) return bytes.narrow(1, 0, count);
  const at::Tensor first_bit = at::arange(count, bytes.options()).mul_(bits);
  const auto byte_with = [&](const at::Tensor& bit) {
    return bytes.index_select(1, bit.floor_divide(8));
  };
  at::Tensor codes = byte_with(first_bit);
  if (8 % bits != 0) codes.add_(byte_with(first_bit.add(bits - 1)), 256);
  const at::Tensor shifts = first_bit.bitwise_and(7).bitwise_xor_(high_nibble_first ? 4 : 0);
  return codes.bitwise_right_shift_(shifts).bitwise_and_((1 << bits) - 1);
}

}  // namespace bigtorch::detail
