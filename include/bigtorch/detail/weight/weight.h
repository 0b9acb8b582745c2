#pragma once

// What stands behind the tensors of a dispatched model.

#include <memory>

#include "bigtorch/detail/memory/window.h"
#include "bigtorch/detail/weight/contents.h"
#include "bigtorch/detail/weight/empty.h"

namespace bigtorch::detail {

/// A weight that reports its execution device and has no data there. Views of it stay lazy; an op
/// that consumes one gets the real bytes.
struct Offloaded : Hollow {
  /// Either it streams through a window, or it is held whole and only its dtype is lazy.
  std::shared_ptr<Window> window;
  int index = -1;
  at::Tensor held;
  /// The dtype that ops see, where compute_dtype sets it.
  std::optional<at::ScalarType> compute_dtype;

  [[nodiscard]] at::ScalarType visible_dtype() const {
    return compute_dtype.value_or(dtypes.back());
  }

  /// Brings fetched values to the dtype that ops see.
  [[nodiscard]] at::Tensor convert(const at::Tensor& stored) const {
    return cast_through(cast_through(stored, dtypes, name), {visible_dtype()}, name);
  }

  /// The rows that a view touches.
  [[nodiscard]] Rows rows_of(const at::Tensor& view) const {
    const std::int64_t count = source->dim() == 0 ? 1 : source->sizes()[0];
    if (view.scalar_type() != visible_dtype()) return {index, 0, count};
    const std::int64_t length = row_length();
    const std::int64_t last = view.storage_offset() + extent(view.sizes(), view.strides()) - 1;
    if (last >= count * length) fail("a view reaches past the end of ", label());
    return {index, view.storage_offset() / length, last / length + 1};
  }

  [[nodiscard]] std::int64_t row_length() const {
    return source->dim() == 0 ? 1 : c10::multiply_integers(source->sizes().slice(1));
  }
};

[[nodiscard]] inline at::Tensor placeholder(const std::shared_ptr<Offloaded>& weight,
                                            c10::Device device) {
  const at::IntArrayRef sizes = weight->source->sizes();
  const at::ScalarType dtype = weight->visible_dtype();
  const c10::Storage storage = make_storage(nullptr, byte_size(sizes, dtype), device, nullptr);
  at::Tensor result = view_of(storage, dtype, sizes);
  hollow_out(storage, weight,
             weight->label() +
                 " is offloaded and has no data pointer. Save it with bigtorch::save_model, "
                 "read it with clone(), or make it real with bigtorch::align_module_device");
  mark(result);
  return result;
}

/// A lazy cast of a whole weight, which is what Module::to(dtype) asks for.
[[nodiscard]] inline at::Tensor recast(const Offloaded& weight, at::ScalarType dtype,
                                       c10::Device device) {
  auto cast = std::make_shared<Offloaded>();
  cast->name = weight.name;
  cast->source = weight.source;
  cast->dtypes = weight.dtypes;
  for (const at::ScalarType step : {weight.visible_dtype(), dtype}) {
    if (step != cast->dtypes.back()) cast->dtypes.push_back(step);
  }
  cast->window = weight.window;
  cast->index = weight.index;
  cast->held = weight.held;
  return placeholder(cast, device);
}

/// The data that a model's tensor keeps in some device's memory. Undefined if it keeps none.
[[nodiscard]] inline at::Tensor memory_held_by(const at::Tensor& tensor) {
  if (const auto* weight = backing_as<Offloaded>(tensor)) return weight->source->in_memory();
  return tensor.is_meta() ? at::Tensor() : tensor;
}

/// A parameter on an accelerator. Ops that take it run there.
struct Anchored : Backing {
  at::Tensor data;
};

[[nodiscard]] inline at::Tensor anchored(const at::Tensor& data) {
  auto anchor = std::make_shared<Anchored>();
  anchor->data = data;
  at::Tensor result =
      tensor_at(data.data_ptr(), data.sizes(), data.scalar_type(), data.device(), anchor);
  mark(result);
  return result;
}

/// An offloaded weight made real for a scope. A write would be lost, so it throws.
struct Borrowed : Backing {
  std::string name;
  at::Tensor data;
};

[[nodiscard]] inline at::Tensor borrowed(const at::Tensor& weight, c10::Device device,
                                         const std::string& name) {
  auto loan = std::make_shared<Borrowed>();
  loan->name = name;
  loan->data =
      weight.to(device, weight.scalar_type(), /*non_blocking=*/false, /*copy=*/true).contiguous();
  at::Tensor result =
      tensor_at(loan->data.data_ptr(), weight.sizes(), weight.scalar_type(), device, loan);
  mark(result);
  return result;
}

}  // namespace bigtorch::detail
