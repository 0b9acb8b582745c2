#include "bigtorch/detail/ranks/product.h"

#include <ATen/ops/cat.h>

#include "ranks/channel.h"

namespace bigtorch::detail {
namespace {

/// How the shares cut a view of their weight.
struct ViewShares {
  explicit ViewShares(const at::Tensor& matrix)
      : dim(cut_to_fit(matrix.sizes(), matrix.strides(), 0).dim) {
    const Offloaded& weight = weight_of(matrix);
    const std::vector<std::int64_t>& bounds = weight.shares->bounds;
    const std::int64_t row_bytes = weight.readable.row_bytes();
    const std::int64_t start = byte_range(matrix).first;
    const std::int64_t step = std::max<std::int64_t>(matrix.stride(dim) * matrix.element_size(), 1);
    const std::int64_t first_row = round_down(start / row_bytes, bounds.back());
    for (const std::int64_t bound : bounds) {
      const std::int64_t bytes = std::max<std::int64_t>((first_row + bound) * row_bytes - start, 0);
      cuts.push_back(std::min(round_up(bytes, step) / step, matrix.size(dim)));
    }
    // A view may reach over several matrices of a stack.
    cuts.back() = matrix.size(dim);
  }

  [[nodiscard]] std::int64_t length(int rank) const { return cuts[rank + 1] - cuts[rank]; }

  [[nodiscard]] std::int64_t longest() const {
    std::int64_t most = 0;
    for (int rank = 0; rank + 1 < std::ssize(cuts); ++rank) most = std::max(most, length(rank));
    return most;
  }

  /// Whether each rank has some terms of every sum, as for GPT-2's weights and in a backward pass.
  /// Otherwise it has some columns of the result.
  [[nodiscard]] bool cuts_sums() const { return dim == 0; }

  /// The dimension of the view along which the weight's rows go.
  std::int64_t dim;
  /// Rank r has the indices from `cuts[r]` up to `cuts[r + 1]`.
  c10::SmallVector<std::int64_t, 9> cuts;
};

/// This rank's part of rows × matrix, in a shape and a dtype that are the same on all ranks.
at::Tensor own_part_of_product(const at::Tensor& rows, const at::Tensor& matrix,
                               const ViewShares& view, MultiplyAlone multiply) {
  const Offloaded& weight = weight_of(matrix);
  const bool widens =
      at::isReducedFloatingType(rows.scalar_type()) && (view.cuts_sums() || weight.readable.codec);
  const at::ScalarType dtype = widens ? at::kFloat : rows.scalar_type();
  const std::int64_t width = view.cuts_sums() ? matrix.size(1) : view.longest();
  const int rank = weight.shares->channel->rank();
  const std::int64_t begin = view.cuts[rank];
  const std::int64_t length = view.length(rank);
  const auto zeros = [&] { return rows.new_zeros({rows.size(0), width}, dtype); };
  if (length == 0) return zeros();
  const at::Tensor part = multiply(view.cuts_sums() ? rows.narrow(1, begin, length) : rows,
                                   matrix.narrow(view.dim, begin, length));
  if (part.size(1) == width) return part.to(dtype).contiguous();
  at::Tensor padded = zeros();
  padded.narrow(1, 0, length).copy_(part);
  return padded;
}

at::Tensor join_parts_of_product(const at::Tensor& parts, const ViewShares& view) {
  std::vector<at::Tensor> each = parts.unbind();
  if (view.cuts_sums()) {
    // In one order, so that every rank gets the same bits.
    at::Tensor sum = each[0].clone();
    for (std::size_t rank = 1; rank < each.size(); ++rank) sum.add_(each[rank]);
    return sum;
  }
  for (int rank = 0; rank < std::ssize(each); ++rank)
    each[rank] = each[rank].narrow(1, 0, view.length(rank));
  return at::cat(each, 1);
}

}  // namespace

at::Tensor multiply_together(const at::Tensor& input, const at::Tensor& matrix,
                             MultiplyAlone multiply) {
  if (input.numel() == 0) return multiply(input, matrix);
  const Offloaded& weight = weight_of(matrix);
  Channel& channel = *weight.shares->channel;
  const ViewShares view(matrix);
  Digest signature;
  signature.add(input.sizes()).add(matrix.sizes()).add(matrix.strides());
  signature.add({matrix.storage_offset(), static_cast<std::int64_t>(matrix.scalar_type()),
                 static_cast<std::int64_t>(matrix.is_neg())});
  JointCall call{.topic = weight.shares->id, .signature = signature.value(), .describe = [&] {
                   return text("multiplies ", weight.label(),
                               matrix.storage_offset() > 0
                                   ? text(" from element ", matrix.storage_offset(), " on")
                                   : "",
                               " by an input of ", dtype_name(input.scalar_type()), input.sizes());
                 }};
  try {
    call.input = input.reshape({-1, matrix.size(0)});
    call.payload = own_part_of_product(call.input, matrix, view, multiply);
  } catch (const std::exception& error) {
    channel.report_failure(error.what());
    throw;
  }
  std::vector<std::int64_t> sizes = input.sizes().vec();
  sizes.back() = matrix.size(1);
  return join_parts_of_product(channel.exchange(call), view).view(sizes);
}

}  // namespace bigtorch::detail
