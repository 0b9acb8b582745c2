#pragma once

// Note [Packed tensors]
// A checkpoint lists a quantised tensor as an ordinary fp32 LazyTensor, whose bytes come from a
// PackedSource: a file that does not exist, and that holds the decoded values. Rules, saving and
// every other reader therefore see the right values without knowing about quantisation. Only the
// loader looks behind the source, in order to keep the weight packed.

#include <memory>
#include <string>
#include <vector>

#include "bigtorch/checkpoint/lazy_tensor.h"
#include "bigtorch/detail/weight/codec.h"

namespace bigtorch::detail {

/// A matrix as its file stores it.
struct PackedMatrix {
  /// Such as codes and scales. The first dimension of each is what Codec::rows_needed counts.
  std::vector<LazyTensor> parts{};
  std::shared_ptr<const Codec> codec{};
  std::int64_t rows = 0;
  std::int64_t row_length = 0;
};

/// The decoded fp32 values of a packed matrix, row after row. A read takes bounded memory.
class BIGTORCH_API PackedSource final : public ByteSource {
 public:
  PackedSource(std::string name, PackedMatrix matrix)
      : name_(std::move(name)), matrix_(std::move(matrix)) {}

  void read(std::int64_t offset, std::span<std::byte> out) const override;
  [[nodiscard]] std::int64_t size() const override {
    return byte_size({matrix_.rows, matrix_.row_length}, at::kFloat);
  }
  [[nodiscard]] const std::string& name() const override { return name_; }
  [[nodiscard]] const PackedMatrix& matrix() const { return matrix_; }

 private:
  std::string name_;
  PackedMatrix matrix_;
};

/// The fp32 tensor of this shape that holds the matrix's values. Errors call its file `origin`.
[[nodiscard]] inline LazyTensor packed_tensor(std::string origin, PackedMatrix matrix,
                                              Shape sizes) {
  return {at::kFloat,
          {.file = std::make_shared<PackedSource>(std::move(origin), std::move(matrix)),
           .sizes = std::move(sizes)}};
}

/// The matrix that a piece's values are decoded from, or null if it is not packed.
[[nodiscard]] inline const PackedMatrix* packed_matrix_of(const Piece& piece) {
  const auto* source = dynamic_cast<const PackedSource*>(piece.file.get());
  return source != nullptr ? &source->matrix() : nullptr;
}

/// Reads a small tensor on the calling thread. A ByteSource that is made from other tensors uses
/// this, since the reader threads are the ones that call it.
[[nodiscard]] at::Tensor read_on_this_thread(const LazyTensor& tensor);

}  // namespace bigtorch::detail
