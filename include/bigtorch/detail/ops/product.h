#pragma once

// Matrix products over blocks of a weight's rows: for a weight larger than the window, and for
// converting to compute_dtype while the block is still in the cache.

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/mkldnn_linear.h>

#include <optional>
#include <vector>

#include "bigtorch/detail/ops/fetch.h"
#include "bigtorch/detail/ops/op.h"

namespace bigtorch::detail {

/// The most that one converted block takes.
inline constexpr std::int64_t kConvertedBlockBytes = 8 * kMiB;

/// input × matrix + bias, where the matrix is a view of an offloaded weight.
struct Product {
  at::Tensor input;
  at::Tensor matrix;
  at::Tensor bias{};
};

[[nodiscard]] inline std::optional<Product> as_product(const Call& call) {
  const std::string& name = call.name();
  const auto is_one = [](const c10::IValue& value) {
    return value.isScalar() && value.toScalar().equal(1);
  };
  std::optional<Product> product;
  if (name == "linear" && call.size() == 3 && call[1].toTensor().dim() == 2) {
    product = {call[0].toTensor(), call[1].toTensor().t(),
               call[2].isTensor() ? call[2].toTensor() : at::Tensor()};
  } else if (name == "addmm" && call.size() == 5 && is_one(call[3]) && is_one(call[4])) {
    product = {call[1].toTensor(), call[2].toTensor(), call[0].toTensor()};
  } else if ((name == "mm" || name == "matmul") && call.size() == 2) {
    product = {call[0].toTensor(), call[1].toTensor()};
  }
  if (!product || product->matrix.dim() != 2 || product->matrix.numel() == 0) return std::nullopt;
  const auto* weight = backing_as<Offloaded>(product->matrix);
  const bool usable =
      weight != nullptr && product->matrix.scalar_type() == weight->visible_dtype() &&
      product->input.dim() > 0 && product->input.size(-1) == product->matrix.size(0) &&
      backing_as<Offloaded>(product->input) == nullptr;
  return usable ? product : std::nullopt;
}

/// The dimension of a matrix along which its memory is cut.
[[nodiscard]] inline std::int64_t major_dim(const at::Tensor& matrix) {
  return matrix.size(1) > 1 && (matrix.size(0) == 1 || matrix.stride(1) > matrix.stride(0)) ? 1 : 0;
}

/// Calls `multiply(input part, matrix block)` for blocks of at most `elements`, or one row.
template <class Multiply>
[[nodiscard]] at::Tensor multiply_in_blocks(const at::Tensor& input, const at::Tensor& matrix,
                                            std::int64_t elements, const Multiply& multiply) {
  const std::int64_t dim = major_dim(matrix);
  const std::int64_t step =
      std::max<std::int64_t>(elements / std::max<std::int64_t>(matrix.stride(dim), 1), 1);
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
    const at::Tensor part = multiply(input.narrow(-1, start, length), block);
    sum =
        sum.defined() ? sum.add_(part) : part.to(c10::promoteTypes(part.scalar_type(), at::kFloat));
    if (start + length == matrix.size(dim)) return sum.to(part.scalar_type());
  }
  return at::cat(columns, -1);
}

/// Such a product is bound by memory, not by arithmetic.
[[nodiscard]] inline bool has_few_rows(const at::Tensor& input) {
  return input.numel() <= 8 * input.size(-1);
}

/// input × weightᵀ. For many rows of fp32, LibTorch's oneDNN kernel is twice as fast on AMD CPUs as
/// the MKL one that `matmul` calls. It knows nothing of autograd or autocast.
[[nodiscard]] inline at::Tensor fastest_linear(const at::Tensor& input, const at::Tensor& weight) {
  const bool suits = weight.is_cpu() && weight.scalar_type() == at::kFloat &&
                     input.options().type_equal(weight.options()) && !has_few_rows(input) &&
                     !input.requires_grad() && !at::autocast::is_autocast_enabled(at::kCPU) &&
                     at::hasMKLDNN() && at::globalContext().userEnabledMkldnn();
  if (!suits) return input.matmul(weight.t());
  return at::mkldnn_linear(input.flatten(0, -2).to_mkldnn(), weight)
      .to_dense()
      .unflatten(0, input.sizes().slice(0, input.dim() - 1));
}

[[nodiscard]] inline at::Tensor multiply_converting(const at::Tensor& input,
                                                    const at::Tensor& stored,
                                                    at::ScalarType dtype) {
  // For a few rows, the block should stay in the cores' own caches.
  const std::int64_t bytes =
      input.is_cpu() && has_few_rows(input)
          ? std::min(512 * kKiB * at::get_num_threads(), kConvertedBlockBytes)
          : kConvertedBlockBytes;
  at::Tensor scratch;
  return multiply_in_blocks(
      input, stored, bytes / dtype_byte_size(dtype),
      [&](const at::Tensor& part, const at::Tensor& block) {
        const bool transposed = major_dim(stored) == 1;
        const at::Tensor rows = transposed ? block.t() : block;
        if (!scratch.defined() || part.requires_grad())
          scratch = at::empty(rows.sizes(), rows.options().dtype(dtype));
        const at::Tensor converted = scratch.narrow(0, 0, rows.size(0)).copy_(rows);
        return transposed ? fastest_linear(part, converted) : part.matmul(converted);
      });
}

[[nodiscard]] inline bool exceeds_window(const Product& product) {
  const auto& window = backing_as<Offloaded>(product.matrix)->window;
  std::int64_t bytes = 0;
  for (const at::Tensor& view : {product.matrix, product.bias}) {
    const auto* weight = backing_as<Offloaded>(view);
    if (window && weight != nullptr && weight->window == window)
      bytes += window->footprint(weight->rows_of(view));
  }
  return window && bytes > window->capacity();
}

/// Returns false, having done nothing, if the op should run whole.
inline bool run_product_in_blocks(Call& call) {
  const std::optional<Product> product = as_product(call);
  if (!product) return false;
  const auto& weight = *backing_as<Offloaded>(product->matrix);
  if (!weight.compute_dtype && !exceeds_window(*product)) return false;

  const Unintercepted plain;
  const bool cut = exceeds_window({product->input, product->matrix});
  const auto multiply = [&](const at::Tensor& input, const at::Tensor& block) {
    const Fetched fetched({block}, cut);
    if (!weight.compute_dtype) return input.matmul(fetched.real(block));
    const at::Tensor stored = fetched.stored(block);
    check_cast(stored, *weight.compute_dtype, weight.name);
    return multiply_converting(input, stored, *weight.compute_dtype);
  };
  const c10::Device device = product->matrix.device();
  const at::Tensor input = product->input.to(device);
  // A quarter of the window, so that more blocks can be on their way.
  at::Tensor result =
      cut ? multiply_in_blocks(input, product->matrix,
                               weight.window->capacity() / 4 / dtype_byte_size(weight.dtypes[0]),
                               multiply)
          : multiply(input, product->matrix);
  if (const at::Tensor& bias = product->bias; bias.defined()) {
    result.add_((backing_as<Offloaded>(bias) == nullptr ? bias : read_view(bias)).to(device));
  }
  call.finish({std::move(result)});
  return true;
}

}  // namespace bigtorch::detail
