#include "adapter/terms.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/dropout.h>

#include <algorithm>
#include <array>
#include <functional>
#include <vector>

#include "bigtorch/detail/core/invariant.h"
#include "kernels/low_rank.h"
#include "weight/threads.h"

namespace bigtorch::detail {
namespace {

/// The rectangle of a matrix that a view shows.
struct MatrixBlock {
  std::array<std::int64_t, 2> start;
  bool transposed;
};

std::optional<MatrixBlock> block_shown(const at::Tensor& view, const TargetPlace& place) {
  const std::int64_t offset = view.storage_offset() - place.offset;
  if (view.dim() != 2 || place.sizes.size() != 2 || offset < 0) return std::nullopt;
  const int major = place.strides[0] >= place.strides[1] ? 0 : 1;
  if (place.strides[1 - major] != 1) return std::nullopt;
  std::array<std::int64_t, 2> start{};
  start.at(major) = offset / place.strides[major];
  start.at(1 - major) = offset % place.strides[major];
  for (const bool transposed : {false, true}) {
    const auto fits = [&](int dim) {
      const int in_view = transposed ? 1 - dim : dim;
      return (view.size(in_view) == 1 || view.stride(in_view) == place.strides[dim]) &&
             start.at(dim) + view.size(in_view) <= place.sizes[dim];
    };
    if (fits(0) && fits(1)) return MatrixBlock{start, transposed};
  }
  return std::nullopt;
}

bool is_whole_target(const at::Tensor& view, const TargetPlace& place) {
  return view.storage_offset() == place.offset && view.sizes() == at::IntArrayRef(place.sizes) &&
         view.strides() == at::IntArrayRef(place.strides);
}

at::Tensor rows_of_factor(const at::Tensor& factor, std::int64_t start, std::int64_t length) {
  return length == factor.size(0) ? factor : factor.narrow(0, start, length);
}

/// The op's input as the first factor takes it.
at::Tensor lora_input(const at::Tensor& input, const TargetPlace& place) {
  const at::Tensor& a = place.target->a;
  at::Tensor result = input.to(a.device(), a.scalar_type());
  const double dropout = place.use->adapter->dropout;
  const bool trains = dropout > 0 && a.requires_grad() && c10::GradMode::is_enabled();
  return trains ? at::dropout(result, dropout, /*train=*/true) : result;
}

std::optional<LoraTerm> product_term(const Product& product, const at::Tensor& view,
                                     const TargetPlace& place, double scale) {
  const auto is_target = [&](const at::Tensor& operand) {
    return shares_storage(operand, view) && operand.storage_offset() == view.storage_offset();
  };
  const bool on_left = is_target(product.left);
  if (on_left == is_target(product.right)) return std::nullopt;
  if (product.addend.defined() && is_target(product.addend)) return std::nullopt;
  at::Tensor matrix = on_left ? product.left : product.right;
  while (matrix.dim() > 2 && repeats_first_dim(matrix)) matrix = matrix.select(0, 0);
  const std::optional<MatrixBlock> block = block_shown(matrix, place);
  if (!block) return std::nullopt;
  // The matrix gains factors[0] × factors[1]ᵀ.
  const AdapterTarget& target = *place.target;
  std::array factors{target.b, target.a.t()};
  if (target.transposed != block->transposed) std::swap(factors[0], factors[1]);
  for (const int dim : {0, 1}) {
    const std::int64_t start = block->start.at(block->transposed ? 1 - dim : dim);
    factors.at(dim) = rows_of_factor(factors.at(dim), start, matrix.size(dim));
  }
  const at::Tensor input = lora_input(on_left ? product.right : product.left, place);
  scale *= product.alpha.toDouble();
  if (on_left) return LoraTerm{factors[0], factors[1].t().matmul(input), scale};
  return LoraTerm{input.matmul(factors[0]), factors[1].t(), scale};
}

/// Calls the op again with other leading arguments.
at::Tensor call_with(const Call& call, const Stack& leading) {
  Stack stack = call.values();
  std::copy(leading.begin(), leading.end(), stack.begin());
  call.op().callBoxed(stack);
  return stack[0].toTensor();
}

bool is_plain_convolution(const Call& call) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"conv1d", "conv2d", "conv3d", "convolution", "_convolution"});
  if (std::ranges::count(kNames, call.name()) == 0) return false;
  const c10::IValue* transposed = call.argument("transposed");
  return call.argument("groups")->toSymInt() == 1 &&
         (transposed == nullptr || !transposed->toBool());
}

template <class Float>
void run_few_rows_of(Call& call, const Product& product, const TargetPlace& place,
                     c10::function_ref<void()> run_base) {
  const AdapterTarget& target = *place.target;
  const kernels::LowRank factors{target.a.const_data_ptr<float>(), target.b.const_data_ptr<float>(),
                                 target.a.size(1), target.a.size(0), target.b.size(0)};
  const double scale = target.scale * place.use->strength * product.alpha.toDouble();
  const auto* values = product.left.const_data_ptr<Float>();
  const std::vector<float> input(values, values + product.left.numel());
  const std::int64_t rows = product.left.numel() / factors.inputs;
  std::vector<float> term(rows * factors.outputs);
  const auto compute_term = [&] {
    for (std::int64_t row = 0; row < rows; ++row) {
      kernels::multiply(factors, static_cast<float>(scale), input.data() + row * factors.inputs,
                        term.data() + row * factors.outputs);
    }
  };
  SideJob job(compute_term);
  run_base();
  job.run_once();
  const at::Tensor result = call[0].toTensor().contiguous();
  check_invariant(result.numel() == std::ssize(term), "a product has a row for each input row");
  auto* sums = result.data_ptr<Float>();
  std::transform(term.begin(), term.end(), sums, sums, std::plus<float>());
  call[0] = result;
}

}  // namespace

at::Tensor LoraTerm::added_to(const at::Tensor& result) const {
  at::Tensor term = first.matmul(second);
  if (dim != -1) term = term.movedim(-1, dim);
  return result.add(term.to(result.device()), scale).to(result.scalar_type());
}

std::optional<LoraTerm> lora_term(const Call& call, const std::optional<Product>& product,
                                  const at::Tensor& view, const TargetPlace& place) {
  const AdapterTarget& target = *place.target;
  const double scale = target.scale * place.use->strength;
  if (product) return product_term(*product, view, place, scale);
  if (!is_whole_target(view, place)) return std::nullopt;
  if (target.is_embedding) {
    if (call.name() != "embedding") return std::nullopt;
    const at::Tensor indices = call[1].toTensor().to(target.a.device());
    // A sparse gradient could not pass through the transpose.
    const at::Tensor rows = call_with(call, {target.a.t(), indices, call[2], call[3], false});
    return LoraTerm{rows, target.b.t(), scale};
  }
  if (view.dim() < 3 || !is_plain_convolution(call) || !call[1].toTensor().is_same(view))
    return std::nullopt;
  const at::Tensor hidden =
      call_with(call, {lora_input(call[0].toTensor(), place), target.a, c10::IValue()});
  const std::int64_t channels = 1 - view.dim();
  return LoraTerm{hidden.movedim(channels, -1), target.b.flatten(1).t(), scale, channels};
}

bool suits_few_rows(const Call& call, const Product& product, const TargetPlace& place) {
  constexpr std::int64_t kFewRows = 8;
  const AdapterTarget& target = *place.target;
  const auto is_dense = [](const at::Tensor& t, at::ScalarType dtype) {
    return t.defined() && t.is_cpu() && t.has_storage() && !t.is_nested() &&
           t.scalar_type() == dtype && t.is_contiguous() && !t.is_neg() && !t._is_zerotensor() &&
           !is_marked(t) && !t._fw_grad(/*level=*/0).defined();
  };
  const at::ScalarType dtype = place.dtype;
  if ((dtype != at::kFloat && dtype != at::kBFloat16 && dtype != at::kHalf) ||
      !is_dense(product.left, dtype) || !is_dense(target.a, at::kFloat) ||
      !is_dense(target.b, at::kFloat) || product.left.numel() > kFewRows * target.a.size(1) ||
      product.left.numel() == 0) {
    return false;
  }
  const at::Tensor& matrix = product.right;
  const bool is_target =
      matrix.is_cpu() && matrix.has_storage() && matrix.scalar_type() == dtype &&
      !matrix.is_neg() &&
      matrix.storage().unsafeGetStorageImpl() == place.storage._unsafe_get_target() &&
      byte_range(matrix) == place.bytes;
  const std::optional<MatrixBlock> block = is_target ? block_shown(matrix, place) : std::nullopt;
  const bool trains = target.a.requires_grad() || target.b.requires_grad() ||
                      call.find([](const at::Tensor& t) { return t.requires_grad(); }).defined();
  return block && block->transposed != target.transposed &&
         !(trains && c10::GradMode::is_enabled()) && !at::autocast::is_autocast_enabled(at::kCPU);
}

void run_on_few_rows(Call& call, const Product& product, const TargetPlace& place,
                     c10::function_ref<void()> run_base) {
  const auto run = place.dtype == at::kFloat  ? run_few_rows_of<float>
                   : place.dtype == at::kHalf ? run_few_rows_of<c10::Half>
                                              : run_few_rows_of<c10::BFloat16>;
  run(call, product, place, run_base);
}

}  // namespace bigtorch::detail
