#pragma once

#include <ATen/ops/empty.h>

#include <memory>
#include <string>

#include "bigtorch/detail/core/cast.h"
#include "bigtorch/detail/core/system.h"
#include "bigtorch/detail/weight/stored_weight.h"

namespace bigtorch::detail {

/// The values of another weight in another dtype. It serves compute_dtype and Module::to.
class CastCodec final : public Codec {
 public:
  /// `name` is the tensor that an overflow blames.
  CastCodec(const StoredWeight& before, std::string name)
      : before_(before.codec), dtype_before_(before.dtype), name_(std::move(name)) {}

  [[nodiscard]] std::string_view format() const override {
    return before_ ? before_->format() : "";
  }

  [[nodiscard]] bool rows_stand_alone() const override {
    return !before_ || before_->rows_stand_alone();
  }

  [[nodiscard]] RowRange rows_needed(std::size_t part, RowRange rows) const override {
    return before_ ? before_->rows_needed(part, rows) : rows;
  }

  void decode(const StoredRows& stored, const at::Tensor& out) const override {
    if (!before_) return convert(stored.parts[0].view(out.sizes()), out);
    // The earlier values go through a small buffer, a few rows at a time.
    const std::int64_t length = out.size(1);
    const std::int64_t step = std::max<std::int64_t>(64 * kKiB / length, 1);
    const at::Tensor buffer =
        at::empty({std::min(step, out.size(0)), length}, out.options().dtype(dtype_before_));
    for (std::int64_t row = 0; row < out.size(0); row += step) {
      const std::int64_t count = std::min(step, out.size(0) - row);
      const std::int64_t first = stored.rows.begin + row;
      before_->decode(narrow(stored, {first, first + count}), buffer.narrow(0, 0, count));
      convert(buffer.narrow(0, 0, count), out.narrow(0, row, count));
    }
  }

 private:
  void convert(const at::Tensor& values, const at::Tensor& out) const {
    check_cast(values, out.scalar_type(), name_);
    out.copy_(values);
  }

  std::shared_ptr<const Codec> before_;
  at::ScalarType dtype_before_;
  std::string name_;
};

/// The same stored bytes, whose values are cast each time that they are decoded.
[[nodiscard]] inline StoredWeight cast_at_use(StoredWeight weight, at::ScalarType dtype,
                                              const std::string& name) {
  if (dtype == weight.dtype) return weight;
  // A packed codec makes the first cast itself, and so keeps its fast products.
  if (!weight.is_packed() || weight.dtype != at::kFloat || !c10::isFloatingType(dtype))
    weight.codec = std::make_shared<CastCodec>(weight, name);
  weight.dtype = dtype;
  return weight;
}

/// Accepts any tensor. The first cast is made as the tensor is read, so it needs no decoding.
[[nodiscard]] inline std::optional<StoredWeight> store_by_casting(const LazyTensor& source,
                                                                  at::ScalarType dtype,
                                                                  const std::string& /*name*/) {
  return StoredWeight::plain(source, dtype);
}

}  // namespace bigtorch::detail
