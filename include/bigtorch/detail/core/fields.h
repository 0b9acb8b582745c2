#pragma once

// The fields of a user's struct, as a tuple of references.

#include <tuple>
#include <type_traits>

namespace bigtorch::detail {

inline constexpr std::size_t kMostFields = 10;

struct AnyField {
  template <class T>
  operator T() const;
};

template <class T, class... Fields>
[[nodiscard]] constexpr std::size_t field_count() {
  if constexpr (sizeof...(Fields) <= kMostFields && requires { T{Fields{}..., AnyField{}}; }) {
    return field_count<T, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

template <class T>
concept ListsItsFields = requires(T& value) {
  value.fields();
};

template <class T>
concept HasFields = ListsItsFields<T> ||
    (std::is_class_v<T>&& std::is_aggregate_v<T> && !std::is_empty_v<T>);

template <HasFields T>
[[nodiscard]] auto fields_of(T& value) {
  if constexpr (ListsItsFields<T>) {
    return value.fields();
  } else {
    constexpr std::size_t kCount = field_count<T>();
    static_assert(kCount <= kMostFields,
                  "give this struct `auto fields() { return std::tie(...); }`");
    // clang-format off
    if constexpr (kCount == 1) { auto& [a] = value; return std::tie(a); }
    if constexpr (kCount == 2) { auto& [a, b] = value; return std::tie(a, b); }
    if constexpr (kCount == 3) { auto& [a, b, c] = value; return std::tie(a, b, c); }
    if constexpr (kCount == 4) { auto& [a, b, c, d] = value; return std::tie(a, b, c, d); }
    if constexpr (kCount == 5) { auto& [a, b, c, d, e] = value; return std::tie(a, b, c, d, e); }
    if constexpr (kCount == 6) { auto& [a, b, c, d, e, f] = value; return std::tie(a, b, c, d, e, f); }
    if constexpr (kCount == 7) { auto& [a, b, c, d, e, f, g] = value; return std::tie(a, b, c, d, e, f, g); }
    if constexpr (kCount == 8) { auto& [a, b, c, d, e, f, g, h] = value; return std::tie(a, b, c, d, e, f, g, h); }
    if constexpr (kCount == 9) { auto& [a, b, c, d, e, f, g, h, i] = value; return std::tie(a, b, c, d, e, f, g, h, i); }
    if constexpr (kCount == 10) { auto& [a, b, c, d, e, f, g, h, i, j] = value; return std::tie(a, b, c, d, e, f, g, h, i, j); }
    // clang-format on
  }
}

}  // namespace bigtorch::detail
