#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace bigtorch::detail {

/// The rows from `begin` up to, but not including, `end`.
struct RowRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t size() const { return end - begin; }
  bool operator==(const RowRange&) const = default;
};

/// Some rows of a weight as they are stored, in the memory of one device.
struct StoredRows {
  RowRange rows;
  /// For each part of the weight, a contiguous tensor with the rows that Codec::rows_needed names.
  c10::SmallVector<at::Tensor, 1> parts;
};

/// Turns the stored bytes of a weight into its values. A weight is stored as one or more *parts*,
/// such as codes and scales. A codec is immutable, and any thread may call it.
class Codec {
 public:
  Codec() = default;
  Codec(const Codec&) = delete;
  Codec& operator=(const Codec&) = delete;
  virtual ~Codec() = default;

  /// The rows of a part, along its first dimension, that these rows of the weight are made from.
  [[nodiscard]] virtual RowRange rows_needed(std::size_t /*part*/, RowRange rows) const {
    return rows;
  }

  /// Writes the values into `out`, which is contiguous, has the shape [rows, row length] and a
  /// floating dtype, and is on the device of the parts. It may take only small temporary memory.
  virtual void decode(const StoredRows& stored, const at::Tensor& out) const = 0;

  /// input × rowsᵀ straight from the stored bytes, for an input of shape [M, row length] on their
  /// device. Returns an undefined tensor if decoding and then multiplying is as fast.
  [[nodiscard]] virtual at::Tensor multiply(const at::Tensor& /*input*/,
                                            const StoredRows& /*stored*/) const {
    return {};
  }
};

}  // namespace bigtorch::detail
