#include "weight/scaled_codec.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>

#include <bit>
#include <cmath>

#include "bigtorch/detail/weight/decoded_source.h"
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

kernels::ScaleType scale_type_of(const at::Tensor& scales) {
  if (scales.scalar_type() == at::kFloat) return kernels::ScaleType::kFloat;
  if (scales.scalar_type() == at::kHalf) return kernels::ScaleType::kHalf;
  if (scales.scalar_type() == at::kBFloat16) return kernels::ScaleType::kBFloat16;
  return kernels::ScaleType::kExponent;
}

/// Its parts are the codes and the scales, then the zeros and the groups if it has them.
class ScaledCodec final : public Codec {
 public:
  explicit ScaledCodec(const ScaledWeight& weight)
      : layout_(weight.layout),
        bits_(std::countr_zero(layout_.table.size())),
        has_zeros_(weight.zeros.has_value()),
        has_groups_(weight.groups.has_value()) {}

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
    return input.is_cpu() ? multiply_on_cpu(input, rows_of(stored)) : at::Tensor();
  }

 private:
  [[nodiscard]] std::int64_t block_row(std::int64_t row) const {
    return layout_.blocks.row_of(row);
  }

  [[nodiscard]] kernels::ScaledRows rows_of(const StoredRows& stored) const {
    return {.bits = bits_,
            .high_nibble_first = layout_.high_nibble_first,
            .table = layout_.table.data(),
            .data = static_cast<const std::uint8_t*>(stored.parts[0].const_data_ptr()),
            .first = stored.rows.begin,
            .count = stored.rows.size(),
            .length = layout_.sizes.back(),
            .row_bytes = stored.parts[0].size(1) * stored.parts[0].element_size(),
            .blocks = layout_.blocks,
            .group_count = stored.parts[1].size(1),
            .groups = has_groups_ ? stored.parts.back().const_data_ptr<std::int32_t>() : nullptr,
            .scale_type = scale_type_of(stored.parts[1]),
            .scales = stored.parts[1].const_data_ptr(),
            .zeros = has_zeros_ ? stored.parts[2].const_data_ptr<std::uint8_t>() : nullptr,
            .factor = layout_.factor};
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
