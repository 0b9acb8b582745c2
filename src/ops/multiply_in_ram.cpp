// The option multiply_on_cpu: a few rows go to the weight, in place of the weight going to them.

#include "bigtorch/detail/ops/multiply.h"
#include "bigtorch/detail/weight/cast_codec.h"

namespace bigtorch::detail {
namespace {

/// All the rows of a weight that was placed in RAM for good, or nothing.
std::optional<StoredRows> rows_fixed_in_ram(const StoredWeight& weight) {
  StoredRows stored{weight.all_rows(), {}};
  for (const Part& part : weight.parts) {
    const at::Tensor data = part.rows(part.all_rows()).in_memory();
    if (!data.defined() || !data.is_cpu() || data.scalar_type() != part.dtype ||
        !data.is_contiguous())
      return std::nullopt;
    stored.parts.push_back(data);
  }
  return stored;
}

/// For a weight without a codec, whose one part is its values.
at::Tensor multiply_values(const at::Tensor& input, const at::Tensor& matrix,
                           const StoredRows& stored) {
  const at::Tensor& part = stored.parts[0];
  const std::int64_t skipped = stored.rows.begin * weight_of(matrix).readable.row_length;
  const at::Tensor values =
      view_of(part.storage(), part.scalar_type(), matrix.sizes(), matrix.strides(),
              part.storage_offset() + matrix.storage_offset() - skipped);
  return matmul_by_halves(input, values);
}

}  // namespace

at::Tensor multiply_in_ram(const at::Tensor& input, const at::Tensor& matrix) {
  const Offloaded& weight = weight_of(matrix);
  if (!may_multiply_in_ram(weight) || !has_few_rows(input) || !weight.shows_values(matrix))
    return {};
  const WeightRows rows{weight.streamed, weight.rows_of(matrix)};
  if (weight.place->residents.has(rows)) return {};
  const Residents::Held held =
      rows.weight->may_stay_in_ram ? weight.place->ram->use(rows, std::nullopt) : nullptr;
  const std::optional<StoredRows> stored = held ? held->stored : rows_fixed_in_ram(weight.readable);
  if (!stored) return {};
  const at::Tensor here = input.cpu().resolve_neg();
  const at::Tensor result =
      weight.readable.codec
          ? multiply_stored(here, matrix, weight.readable.narrow(*stored, rows.rows))
          : multiply_values(here, matrix, *stored);
  return result.defined() ? result.to(weight.device, /*non_blocking=*/true) : result;
}

}  // namespace bigtorch::detail
