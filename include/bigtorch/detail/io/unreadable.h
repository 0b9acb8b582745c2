#pragma once

#include <memory>
#include <string>

#include "bigtorch/checkpoint/lazy_tensor.h"

namespace bigtorch::detail {

/// Stands behind a tensor that a file names but that cannot be read, such as a sparse one. The name
/// then passes through rules and matching like any other, and is an error only if it is needed.
class UnreadableSource final : public ByteSource {
 public:
  explicit UnreadableSource(std::string error) : error_(std::move(error)) {}

  void read(std::int64_t /*offset*/, std::span<std::byte> /*out*/) const override {
    fail<CheckpointError>(error_);
  }
  [[nodiscard]] std::int64_t size() const override { return sizeof(float); }
  [[nodiscard]] const std::string& name() const override { return error_; }

 private:
  std::string error_;
};

/// With its true dtype and shape, if they are known, it passes through rules that join or split it.
[[nodiscard]] inline LazyTensor unreadable_tensor(std::string error,
                                                  at::ScalarType dtype = at::kFloat,
                                                  const Shape& sizes = {1, 1}) {
  return {dtype, {.file = std::make_shared<UnreadableSource>(std::move(error)), .sizes = sizes}};
}

/// What `find` returns, or an unreadable tensor if it throws CheckpointError. A defect matters only
/// in a tensor that is needed, and a reader does not know yet which those are.
template <class Find, class... DtypeAndSizes>
[[nodiscard]] LazyTensor tensor_or_error(const Find& find, const DtypeAndSizes&... known) {
  try {
    return find();
  } catch (const CheckpointError& error) {
    return unreadable_tensor(error.what(), known...);
  }
}

/// The error that reading the tensor would throw, or null if it is readable.
[[nodiscard]] inline const std::string* why_unreadable(const LazyTensor& tensor) {
  for (const Piece& piece : tensor.pieces()) {
    if (const auto* source = dynamic_cast<const UnreadableSource*>(piece.file.get()))
      return &source->name();
  }
  return nullptr;
}

inline void require_readable(const LazyTensor& tensor) {
  if (const std::string* error = why_unreadable(tensor)) fail<CheckpointError>(*error);
}

}  // namespace bigtorch::detail
