#pragma once

// Walks the tensors inside nested values. util/nested.h lists the types that it enters.

#include <ATen/core/ivalue.h>

#include <iterator>
#include <variant>
#include <vector>

#include "bigtorch/detail/core/fields.h"

namespace bigtorch::detail {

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

}  // namespace bigtorch::detail
