#include "bigtorch/detail/core/origin.h"

#include <ATen/ops/_unique.h>

#include "bigtorch/detail/core/weak_map.h"

namespace bigtorch::detail {
namespace {

/// It is never destroyed, since tensors may outlive any static.
WeakMap<WeakTensor, Origin>& origins() {
  static auto& origins = *new WeakMap<WeakTensor, Origin>;
  return origins;
}

Origin origin_of(const at::Tensor& tensor) { return origins().get(tensor.unsafeGetTensorImpl()); }

/// Whether the values show no order along any dimension. It is asked only if the origin is unknown.
bool looks_random(const at::Tensor& tensor) {
  constexpr std::int64_t kEnough = 16;
  if (!tensor.is_floating_point() || tensor.numel() < kEnough) return false;
  at::Tensor sample = tensor;
  for (std::int64_t d = 0; d < sample.dim(); ++d) sample = sample.slice(d, 0, d < 2 ? 256 : 8);
  sample = sample.to(at::kCPU, at::kDouble);
  if (std::get<0>(at::_unique(sample)).numel() <= std::min(sample.numel() / 2, kEnough))
    return false;
  const auto spread = sample.var().item<double>();
  // The mean squared difference of independent values is twice their variance. Computed buffers
  // often interleave two series, such as sines and cosines, so values two apart are compared too.
  for (std::int64_t d = 0; d < sample.dim(); ++d) {
    for (std::int64_t lag = 1; lag <= 2 && lag < sample.size(d); ++lag) {
      const at::Tensor step = sample.slice(d, lag).sub(sample.slice(d, 0, -lag));
      if (!(step.square().mean().item<double>() > 0.6 * spread)) return false;
    }
  }
  return true;
}

}  // namespace

void set_origin(const at::Tensor& tensor, Origin origin) {
  origins().update(weak_tensor(tensor), [&](Origin& recorded) { recorded = origin; });
}

void note_overwrite(const at::Tensor& buffer, const at::Tensor& value) {
  if (origin_of(buffer) == Origin::kNeverSaved) return;
  // Many checkpoints hold computed buffers too, with the very values that the constructor gives.
  const auto is_readable = [](const at::Tensor& t) {
    return !t.is_meta() && has_data(t.storage());
  };
  if (origin_of(buffer) != Origin::kArbitrary && is_readable(buffer) && is_readable(value) &&
      buffer.dtype() == value.dtype() && buffer.cpu().equal(value.cpu()))
    return;
  set_origin(buffer, was_computed_in_constructor(buffer) ? Origin::kComputedThenLoaded
                                                         : Origin::kArbitrary);
}

bool is_computed_buffer(const at::Tensor& buffer) {
  if (buffer.is_meta()) return false;
  if (buffer.numel() == 0) return true;
  const Origin origin = origin_of(buffer);
  if (origin == Origin::kNeverSaved) return true;
  if (origin != Origin::kComputed && origin != Origin::kUnknown) return false;
  if (buffer.eq(0).all().item<bool>() || buffer.eq(1).all().item<bool>()) return false;
  return origin == Origin::kComputed || !looks_random(buffer);
}

bool was_computed_in_constructor(const at::Tensor& buffer) {
  const Origin origin = origin_of(buffer);
  return origin == Origin::kComputedThenLoaded || origin == Origin::kNeverSaved ||
         (origin == Origin::kComputed && is_computed_buffer(buffer));
}

}  // namespace bigtorch::detail
