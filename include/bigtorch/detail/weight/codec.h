#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string_view>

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

  /// The name of a packed format, such as "Q4_K". A packed weight stays as it is stored even when
  /// it is resident. Empty for a codec that only converts each element by itself.
  [[nodiscard]] virtual std::string_view format() const = 0;

  /// Whether each row is made from that same row of every part, wherever it lies in the weight.
  /// Scattered rows can then be gathered and decoded together.
  [[nodiscard]] virtual bool rows_stand_alone() const { return false; }

  /// The rows of a part, along its first dimension, that these rows of the weight are made from.
  [[nodiscard]] virtual RowRange rows_needed(std::size_t /*part*/, RowRange rows) const {
    return rows;
  }

  /// Writes the values into `out`, which is contiguous, has the shape [rows, row length] and the
  /// weight's dtype, and is on the device of the parts. It may take only small temporary memory.
  /// A packed weight starts as fp32, but its codec must round to whatever floating dtype `out` has.
  virtual void decode(const StoredRows& stored, const at::Tensor& out) const = 0;

  /// input × rowsᵀ straight from the stored bytes, for an input of shape [M, row length] on their
  /// device. Returns an undefined tensor if decoding and then multiplying is as fast.
  [[nodiscard]] virtual at::Tensor multiply(const at::Tensor& /*input*/,
                                            const StoredRows& /*stored*/) const {
    return {};
  }

  /// Some of the rows that are in memory, without a copy.
  [[nodiscard]] StoredRows narrow(const StoredRows& stored, RowRange rows) const {
    StoredRows result{rows, {}};
    for (std::size_t i = 0; i < stored.parts.size(); ++i) {
      const RowRange wanted = rows_needed(i, rows);
      const std::int64_t skipped =
          wanted.size() > 0 ? wanted.begin - rows_needed(i, stored.rows).begin : 0;
      result.parts.push_back(stored.parts[i].narrow(0, skipped, wanted.size()));
    }
    return result;
  }
};

}  // namespace bigtorch::detail
