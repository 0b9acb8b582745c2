#pragma once

// Functions over the tensors inside nested values: tuples, pairs, arrays, sequences, maps,
// optionals, variants, IValues, aggregates of up to ten fields, and classes that have
// `auto fields() { return std::tie(...); }`. All else is passed on as it is.

#include <ATen/core/ivalue.h>

#include <iterator>
#include <optional>
#include <variant>

#include "bigtorch/detail/core/fields.h"
#include "bigtorch/placement.h"

namespace bigtorch {
namespace detail {

template <class T, class Function>
void replace_tensors(T& value, Function& function);

/// An IValue's containers are shared by its copies, so new ones are made.
template <class Function>
void replace_in_ivalue(c10::IValue& value, Function& function) {
  const auto replaced = [&](c10::IValue item) {
    replace_tensors(item, function);
    return item;
  };
  if (value.isTensor()) {
    at::Tensor tensor = value.toTensor();
    replace_tensors(tensor, function);
    value = std::move(tensor);
  } else if (value.isTuple()) {
    const auto tuple = value.toTuple();
    std::vector<c10::IValue> items;
    for (const auto& item : tuple->elements()) items.push_back(replaced(item));
    const auto type = tuple->type();
    value = type->schema() ? c10::ivalue::Tuple::createNamed(std::move(items), type)
                           : c10::ivalue::Tuple::create(std::move(items));
  } else if (value.isList()) {
    auto list = value.toList().copy();
    for (std::size_t i = 0; i < list.size(); ++i) list.set(i, replaced(list.get(i)));
    value = list;
  } else if (value.isGenericDict()) {
    auto dict = value.toGenericDict().copy();
    for (const auto& entry : dict) entry.setValue(replaced(entry.value()));
    value = dict;
  }
}

template <class Range, class Function>
void replace_in_range(Range& range, Function& function) {
  if constexpr (requires { range.set(range.begin()->first, range.begin()->second); }) {
    for (auto [key, item] : range) {
      replace_tensors(item, function);
      range.set(key, std::move(item));
    }
  } else if constexpr (requires {
                         typename Range::mapped_type;
                         range.begin()->second;
                       }) {
    for (auto& entry : range) replace_tensors(entry.second, function);
  } else if constexpr (requires {
                         range.begin()->key();
                         range.keys();
                       }) {
    for (auto& entry : range) replace_tensors(entry.value(), function);
  } else if constexpr (requires {
                         range.copy();
                         c10::IValue(range);
                       }) {
    c10::IValue boxed(range);
    replace_in_ivalue(boxed, function);
    range = boxed.to<Range>();
  } else if constexpr (std::is_lvalue_reference_v<decltype(*range.begin())>) {
    for (auto& item : range) replace_tensors(item, function);
  }
}

template <class T, class Function>
void replace_tensors(T& value, Function& function) {
  const auto each = [&](auto&... items) { (replace_tensors(items, function), ...); };
  if constexpr (std::is_const_v<T>) {
    static_assert(!std::is_same_v<T, const at::Tensor>, "a const tensor cannot be replaced");
  } else if constexpr (std::is_same_v<T, at::Tensor>) {
    if (value.defined()) value = function(value);
  } else if constexpr (std::is_same_v<T, c10::IValue>) {
    replace_in_ivalue(value, function);
  } else if constexpr (requires {
                         value.has_value();
                         value.reset();
                         *value;
                       }) {
    if (value) each(*value);
  } else if constexpr (requires { std::variant_size<T>::value; }) {
    std::visit(each, value);
  } else if constexpr (requires { std::tuple_size<T>::value; }) {
    std::apply(each, value);
  } else if constexpr (!ListsItsFields<T> && requires { value.begin() != value.end(); }) {
    replace_in_range(value, function);
  } else if constexpr (HasFields<T>) {
    std::apply(each, fields_of(value));
  }
}

}  // namespace detail

/// A copy of `data`, of the same type, with `func(tensor)` in place of each tensor.
template <class Function, class T>
[[nodiscard]] T recursively_apply(Function func, T data) {
  detail::replace_tensors(data, func);
  return data;
}

template <class T>
[[nodiscard]] T send_to_device(T data, Placement device, bool non_blocking = false) {
  const c10::Device target = device.device();
  return recursively_apply(
      [&](const at::Tensor& tensor) {
        return tensor.to(target, tensor.scalar_type(), non_blocking);
      },
      std::move(data));
}

/// The device of the first tensor, if there is one.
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

/// Casts the fp16 and bf16 tensors.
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
