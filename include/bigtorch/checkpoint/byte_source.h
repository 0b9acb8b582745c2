#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "bigtorch/detail/core/api.h"

namespace bigtorch {

/// The bytes of one checkpoint file, read by position. Several threads call `read` at once, and the
/// bytes must stay the same for as long as a model streams from them.
class BIGTORCH_API ByteSource {
 public:
  ByteSource() = default;
  ByteSource(const ByteSource&) = delete;
  ByteSource& operator=(const ByteSource&) = delete;
  virtual ~ByteSource() = default;

  /// Fills `out` with the bytes from `offset` on, or throws. The range lies within size().
  virtual void read(std::int64_t offset, std::span<std::byte> out) const = 0;
  /// The number of bytes in the file.
  [[nodiscard]] virtual std::int64_t size() const = 0;
  /// What error messages call it.
  [[nodiscard]] virtual const std::string& name() const = 0;
};

}  // namespace bigtorch
