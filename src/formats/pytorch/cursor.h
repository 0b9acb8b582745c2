#pragma once

#include <cstring>
#include <string>
#include <string_view>

#include "bigtorch/error.h"

namespace bigtorch::detail {

/// The bytes ended before the structure in them did.
class EndOfData : public CheckpointError {
 public:
  using CheckpointError::CheckpointError;
};

/// Reads little-endian fields in order, and never past the end.
class Cursor {
 public:
  Cursor(std::string_view bytes, const std::string& origin) : rest_(bytes), origin_(origin) {}

  [[nodiscard]] std::string_view rest() const { return rest_; }
  [[nodiscard]] const std::string& origin() const { return origin_; }

  std::string_view take(std::uint64_t count) {
    if (count > rest_.size())
      fail<EndOfData>(origin_, " is truncated or damaged: a record ends too early");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  template <class T>
  T number() {
    T value{};
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  /// Without its newline.
  std::string_view line() {
    const std::string_view text = take(rest_.find('\n'));
    take(1);
    return text;
  }

 private:
  std::string_view rest_;
  const std::string& origin_;
};

}  // namespace bigtorch::detail
