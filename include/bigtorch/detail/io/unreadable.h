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

[[nodiscard]] inline LazyTensor unreadable_tensor(std::string error) {
  return {at::kFloat,
          {.file = std::make_shared<UnreadableSource>(std::move(error)), .sizes = {1, 1}}};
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
