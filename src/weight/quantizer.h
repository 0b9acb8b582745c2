#pragma once

#include "weight/block_codec.h"

namespace bigtorch::detail {

class Quantizer {
 public:
  /// `method` is "q8_0" or "q4_k", in either case. Throws for any other.
  explicit Quantizer(std::string method);

  [[nodiscard]] const BlockType& type() const { return type_; }

  /// The blocks of a matrix or a stack of matrices, which are computed whenever they are read.
  /// Nothing for any other tensor, or if its rows are not whole blocks. Errors call it `name`.
  [[nodiscard]] std::optional<Blocks> blocks(const LazyTensor& tensor,
                                             const std::string& name) const;

 private:
  BlockType type_;
};

}  // namespace bigtorch::detail
