#pragma once

// Matrix products over blocks of a weight's rows: for a weight that is larger than the window, and
// for one that must be decoded, so that each block is multiplied while it is still in the cache.

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/mkldnn_linear.h>

#include <vector>

#include "bigtorch/detail/ops/autocast.h"
#include "bigtorch/detail/ops/copy.h"
#include "bigtorch/detail/ops/gradient.h"
#include "bigtorch/detail/ranks/product.h"

namespace bigtorch::detail {

/// input × matrix, from `multiply(part of the input, block)` for blocks that span at most
/// `elements`, or one row.
template <class Multiply>
[[nodiscard]] at::Tensor multiply_in_blocks(const at::Tensor& input, const at::Tensor& matrix,
                                            std::int64_t elements, const Multiply& multiply) {
  const auto [dim, step] = cut_to_fit(matrix.sizes(), matrix.strides(), elements);
  if (step >= matrix.size(dim)) return multiply(input, matrix);
  std::vector<at::Tensor> columns;
  at::Tensor sum;
  for (std::int64_t start = 0; start < matrix.size(dim); start += step) {
    const std::int64_t length = std::min(step, matrix.size(dim) - start);
    const at::Tensor block = matrix.narrow(dim, start, length);
    if (dim == 1) {
      columns.push_back(multiply(input, block));
      continue;
    }
    // As in LibTorch's kernels, narrow floats are summed in fp32 and all else in its own dtype.
    const at::Tensor part = multiply(input.narrow(-1, start, length), block);
    const bool narrow = at::isReducedFloatingType(part.scalar_type());
    sum = sum.defined() ? sum.add_(part) : narrow ? part.to(at::kFloat) : part;
    if (start + length == matrix.size(dim)) return sum.to(part.scalar_type());
  }
  return at::cat(columns, -1);
}

/// Such a product is bound by memory, not by arithmetic.
[[nodiscard]] inline bool has_few_rows(const at::Tensor& input) {
  return input.numel() <= 8 * input.size(-1);
}

/// For many rows of fp32, LibTorch's oneDNN kernel is twice as fast on AMD CPUs as the MKL one that
/// `matmul` calls.
[[nodiscard]] inline at::Tensor fastest_matmul(const at::Tensor& input, const at::Tensor& matrix) {
  const bool suits = matrix.is_cpu() && matrix.scalar_type() == at::kFloat &&
                     !has_few_rows(input) && matrix.t().is_contiguous() && at::hasMKLDNN() &&
                     at::globalContext().userEnabledMkldnn();
  if (!suits) return input.matmul(matrix);
  return at::mkldnn_linear(input.flatten(0, -2).to_mkldnn(), matrix.t())
      .to_dense()
      .unflatten(0, input.sizes().slice(0, input.dim() - 1));
}

/// The codec's own product, if the matrix is whole rows of the weight, transposed. Else undefined.
[[nodiscard]] inline at::Tensor multiply_stored(const at::Tensor& input, const at::Tensor& matrix,
                                                const StoredRows& stored) {
  const StoredWeight& weight = weight_of(matrix).readable;
  const bool whole_rows =
      weight_of(matrix).shows_values(matrix) && matrix.size(0) == weight.row_length &&
      matrix.size(1) == stored.rows.size() &&
      is_dense({matrix.size(1), matrix.size(0)}, {matrix.stride(1), matrix.stride(0)});
  if (!whole_rows) return {};
  at::Tensor rows = input.dim() == 2 ? input : input.reshape({-1, weight.row_length});
  if (rows.is_neg()) rows = rows.resolve_neg();
  // The result stays in fp32 until a bias has been added to it.
  if (at::isReducedFloatingType(rows.scalar_type())) rows = rows.to(at::kFloat);
  at::Tensor result = weight.codec->multiply(rows, stored);
  if (!result.defined() || input.dim() == 2) return result;
  Shape sizes(input.sizes());
  sizes.back() = matrix.size(1);
  return result.view(sizes);
}

/// input × matrix, where the window can hold the matrix and its weight has a codec.
[[nodiscard]] inline at::Tensor multiply_decoding(const at::Tensor& input, const at::Tensor& matrix,
                                                  bool in_sequence) {
  const Offloaded& weight = weight_of(matrix);
  const std::int64_t element = matrix.element_size();
  const std::int64_t row_bytes = weight.readable.row_bytes();
  const std::int64_t dim = cut_to_fit(matrix.sizes(), matrix.strides(), 0).dim;
  // For a few rows, the block should stay in the cores' own caches.
  const std::int64_t wanted = input.is_cpu() && has_few_rows(input)
                                  ? std::min(512 * kKiB * at::get_num_threads(), kDecodedBlockBytes)
                                  : kDecodedBlockBytes;
  // Rows are decoded whole, so a block that starts and ends within them takes two more.
  const bool on_rows = matrix.stride(dim) * element % row_bytes == 0 &&
                       matrix.storage_offset() * element % row_bytes == 0;
  const std::int64_t slack = decoding_footprint(on_rows ? 0 : 2 * row_bytes);
  const std::int64_t room = weight.pool->scratch().room(weight.device);
  const std::int64_t whole = Loan::bytes_to_decode(matrix);
  const bool at_once = whole <= std::min(wanted + slack, room);
  const std::int64_t slice = extent(matrix.size(1 - dim), matrix.stride(1 - dim)) * element;
  const std::int64_t block =
      std::max(round_down(std::min(wanted, room - slack), row_bytes), round_up(slice, row_bytes));

  Loan loan(matrix, at_once ? whole : block + slack, in_sequence);
  const StoredRows stored = loan.stored(matrix);
  if (at::Tensor result = multiply_stored(input, matrix, stored); result.defined()) return result;
  return multiply_in_blocks(input, matrix, (at_once ? whole : block) / element,
                            [&](const at::Tensor& part, const at::Tensor& piece) {
                              return fastest_matmul(part, loan.values(piece, stored));
                            });
}

[[nodiscard]] inline bool may_multiply_in_ram(const Offloaded& weight) {
  return weight.member->multiply_on_cpu && weight.streamed != nullptr && !weight.device.is_cpu();
}

/// input × matrix by the CPU, with the result on the weight's accelerator. Undefined unless the
/// input has few rows and the matrix is in RAM only.
[[nodiscard]] at::Tensor multiply_in_ram(const at::Tensor& input, const at::Tensor& matrix);

/// input × matrix, where the matrix is a view of an offloaded weight of any size.
[[nodiscard]] inline at::Tensor multiply_by_weight(const at::Tensor& input,
                                                   const at::Tensor& matrix) {
  const Offloaded& weight = weight_of(matrix);
  // An expert that got no tokens is not read.
  if (input.numel() == 0)
    return input.narrow(-1, 0, 1).matmul(input.new_zeros({1, matrix.size(1)}));
  const auto steady = weight.pool->hold_steady();
  if (at::Tensor result = multiply_in_ram(input, matrix); result.defined()) return result;
  const RowRange rows = weight.rows_of(matrix);
  const bool cut = !weight.fits_window(rows) && !weight.can_displace_others(rows);
  const auto multiply = [&](const at::Tensor& part, const at::Tensor& block) {
    if (weight.readable.codec) return multiply_decoding(part, block, cut);
    Loan loan(block, 0, cut);
    const at::Tensor values = loan.values(block, loan.stored(block));
    return weight.compute_dtype ? matmul_by_halves(part, values) : part.matmul(values);
  };
  if (!cut) return multiply(input, matrix);
  const std::int64_t bytes = weight.window_block() * dtype_byte_size(weight.readable.dtype);
  return multiply_in_blocks(input, matrix, bytes / matrix.element_size(), multiply);
}

/// Whether the op is best left to run as it is, which gives the bits of an ordinary weight.
[[nodiscard]] inline bool runs_whole(const at::Tensor& input, const at::Tensor& matrix,
                                     const at::Tensor& addend) {
  const Offloaded& weight = weight_of(matrix);
  const bool has_own_product =
      weight.compute_dtype && (weight.readable.codec || suits_halves(input, matrix));
  if (has_own_product || weight.readable.is_packed() || weight.shares ||
      may_multiply_in_ram(weight))
    return false;
  std::int64_t streamed = 0;
  std::int64_t decoded = 0;
  for (const at::Tensor& view : {matrix, addend}) {
    if (!is_placeholder(view) || view.numel() == 0 || weight_of(view).pool != weight.pool) continue;
    decoded += Loan::bytes_to_decode(view);
    const Offloaded& each = weight_of(view);
    const RowRange rows = each.rows_of(view);
    if (each.streamed != nullptr && !each.can_displace_others(rows))
      streamed += WeightRows{each.streamed, rows}.footprint(weight.device);
  }
  return streamed <= weight.place->window.capacity() &&
         (decoded == 0 || decoded <= weight.pool->scratch().room(weight.device));
}

/// fp16 overflows easily, so a sum over blocks, or a product that alpha will shrink, needs fp32.
[[nodiscard]] inline bool needs_fp32(const at::Tensor& matrix, const at::Scalar& alpha) {
  return matrix.scalar_type() == at::kHalf && can_cast_lazily(matrix, at::kFloat) &&
         (!alpha.equal(1) || cut_to_fit(matrix.sizes(), matrix.strides(), 0).dim == 0);
}

/// Undefined if the op should run whole, as it must if it is to refuse its operands.
[[nodiscard]] inline at::Tensor multiply(const Product& product) {
  const c10::NoGradGuard no_grad;
  const auto& [left, right, addend, beta, alpha] = product;
  // Shares come first, since whether another weight is a placeholder may differ between ranks.
  const auto priority = [](const at::Tensor& operand) {
    return std::tuple(has_shares(operand), is_placeholder(operand), operand.numel());
  };
  const bool on_left = is_placeholder(left) && priority(left) > priority(right);
  const at::Tensor& weight = on_left ? left : right;
  const at::Tensor& other = on_left ? right : left;
  if (!is_placeholder(weight) || weight.dim() != 2 || weight.numel() == 0 || other.dim() == 0 ||
      other.is_nested() || other._is_zerotensor()) {
    return {};
  }
  // W × X is (Xᵀ × Wᵀ)ᵀ.
  const bool flips = on_left && other.dim() > 1;
  at::Tensor matrix = on_left ? weight.t() : weight;
  if (other.numel() > 0 && runs_whole(other, matrix, addend)) return {};
  const at::ScalarType dtype = weight.scalar_type();
  if (other.scalar_type() != dtype || other.size(flips ? -2 : -1) != matrix.size(0) ||
      (addend.defined() && (addend.scalar_type() != dtype || addend.dim() > other.dim()))) {
    return {};
  }
  if (needs_fp32(matrix, alpha)) matrix = cast_weight(matrix, at::kFloat);
  at::Tensor input = with_values(other);
  if (input.layout() != at::kStrided) input = input.to_dense();
  input = input.device() == weight.device() ? with_dtype(input, matrix.scalar_type())
                                            : input.to(weight.device(), matrix.scalar_type());
  const at::Tensor rows = flips ? input.mT() : input;
  at::Tensor result = has_shares(matrix) ? multiply_together(rows, matrix, multiply_by_weight)
                                         : multiply_by_weight(rows, matrix);
  if (flips) result = result.mT().contiguous();
  // A factor of 0 hides even a NaN.
  if (!alpha.equal(1)) alpha.equal(0) ? result.zero_() : result.mul_(alpha);
  if (addend.defined() && !beta.equal(0))
    result.add_(with_values(addend).to(weight.device()), beta);
  return with_dtype(result, dtype);
}

template <DescribeProduct kDescribe>
bool handle_product(Call& call) {
  apply_autocast(call);
  const std::optional<Product> product = kDescribe(call);
  const Unintercepted plain;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::Tensor result = product ? multiply(*product) : at::Tensor();
  if (!result.defined()) return false;
  call.finish({ProductGradient::record(*product, result)});
  return true;
}

}  // namespace bigtorch::detail
