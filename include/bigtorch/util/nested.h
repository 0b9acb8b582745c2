#pragma once

// Functions over the tensors inside nested values.

#include <optional>

#include "bigtorch/detail/core/nested.h"
#include "bigtorch/placement.h"

namespace bigtorch {

/// Returns a copy of `data`, of the same type, with `func(tensor)` in place of each tensor.
///
/// It looks inside tuples, pairs, arrays, sequences, maps, optionals, variants, IValues, aggregates
/// of up to ten fields, and classes that have `auto fields() { return std::tie(...); }`. All else
/// is passed on as it is.
template <class Function, class T>
[[nodiscard]] T recursively_apply(Function func, T data) {
  detail::replace_tensors(data, func);
  return data;
}

/// Moves every tensor that recursively_apply finds in `data` to the device.
template <class T>
[[nodiscard]] T send_to_device(T data, Placement device, bool non_blocking = false) {
  const c10::Device target = device.device();
  return recursively_apply(
      [&](const at::Tensor& tensor) {
        return tensor.to(target, tensor.scalar_type(), non_blocking);
      },
      std::move(data));
}

/// Returns the device of the first tensor that recursively_apply finds in `data`, if there is one.
template <class T>
[[nodiscard]] std::optional<c10::Device> find_device(const T& data) {
  std::optional<c10::Device> found;
  (void)recursively_apply(
      [&](const at::Tensor& tensor) {
        if (!found) found = tensor.device();
        return tensor;
      },
      data);
  return found;
}

/// Casts to fp32 every fp16 and bf16 tensor that recursively_apply finds in `data`.
template <class T>
[[nodiscard]] T convert_to_fp32(T data) {
  return recursively_apply(
      [](const at::Tensor& tensor) {
        const bool half =
            tensor.scalar_type() == at::kHalf || tensor.scalar_type() == at::kBFloat16;
        return half ? tensor.to(at::kFloat) : tensor;
      },
      std::move(data));
}

}  // namespace bigtorch
