#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "bigtorch/error.h"

namespace bigtorch {

/// One value of a GGUF file's metadata. Every integer type of the file becomes int64_t, and so do
/// the elements of an array of booleans. Both floating types become double.
using GgufValue = std::variant<bool, std::int64_t, double, std::string, std::vector<std::int64_t>,
                               std::vector<double>, std::vector<std::string>>;

/// The keys and values of a GGUF file, such as "general.architecture" and "tokenizer.ggml.tokens".
class GgufMetadata {
 public:
  GgufMetadata() = default;
  /// Takes the keys and values. `origin` is what error messages call the file.
  GgufMetadata(std::string origin, std::map<std::string, GgufValue> values)
      : origin_(std::move(origin)), values_(std::move(values)) {}

  /// Every key with its value.
  [[nodiscard]] const std::map<std::string, GgufValue>& values() const { return values_; }
  /// Whether there is no key.
  [[nodiscard]] bool empty() const { return values_.empty(); }

  /// Returns the key's value, or null if the key is absent. Throws CheckpointError if it holds
  /// another type than `T`.
  template <class T>
  [[nodiscard]] const T* find(std::string_view key) const {
    const auto found = values_.find(std::string(key));
    if (found == values_.end()) return nullptr;
    if (const T* value = std::get_if<T>(&found->second)) return value;
    detail::fail<CheckpointError>(origin_, " gives '", key, "' as ", kind_of(found->second),
                                  ", where ", kind_of(T()), " is needed");
  }

  /// Returns the key's value. Throws CheckpointError if the key is absent or holds another type.
  template <class T>
  [[nodiscard]] const T& at(std::string_view key) const {
    const T* value = find<T>(key);
    if (value == nullptr) detail::fail<CheckpointError>(origin_, " has no key '", key, "'");
    return *value;
  }

 private:
  static const char* kind_of(const GgufValue& value) {
    constexpr std::array kKinds{"a boolean",          "an integer",
                                "a floating number",  "text",
                                "a list of integers", "a list of floating numbers",
                                "a list of texts"};
    return kKinds.at(value.index());
  }

  std::string origin_;
  std::map<std::string, GgufValue> values_;
};

}  // namespace bigtorch
