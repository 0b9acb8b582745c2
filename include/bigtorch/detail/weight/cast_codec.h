#pragma once

#include <ATen/ops/empty.h>

#include <memory>
#include <string>

#include "bigtorch/detail/core/api.h"
#include "bigtorch/detail/core/cast.h"
#include "bigtorch/detail/core/system.h"
#include "bigtorch/detail/weight/stored_weight.h"

namespace bigtorch::detail {

/// input × matrixᵀ in fp32 for a contiguous matrix of fp16 or bf16, as in Codec::multiply. It is
/// undefined for any other dtype.
[[nodiscard]] BIGTORCH_API at::Tensor multiply_halves(const at::Tensor& input,
                                                      const at::Tensor& matrix);

/// Whether multiply_halves serves input × matrix, and is faster than LibTorch's product in the
/// matrix's dtype. It reads no values.
[[nodiscard]] BIGTORCH_API bool suits_halves(const at::Tensor& input, const at::Tensor& matrix);

/// `input.matmul(matrix)` for ordinary tensors of one dtype. If it suits_halves, the result is in
/// fp32.
[[nodiscard]] BIGTORCH_API at::Tensor matmul_by_halves(const at::Tensor& input,
                                                       const at::Tensor& matrix);

/// The values of another weight in another dtype. It serves compute_dtype and Module::to.
class CastCodec final : public Codec {
 public:
  /// `name` is the tensor that an overflow blames.
  CastCodec(const StoredWeight& before, at::ScalarType dtype, std::string name)
      : before_(before.codec), steps_{before.dtype}, dtype_(dtype), name_(std::move(name)) {
    const auto* earlier = dynamic_cast<const CastCodec*>(before.codec.get());
    if (earlier == nullptr) return;
    // Casts do not nest, and one that rounded nothing is forgotten, so any number of them is cheap.
    before_ = earlier->before_;
    steps_ = earlier->steps_;
    if (!holds_all_values(before.dtype, steps_.back())) steps_.push_back(before.dtype);
  }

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
    if (!before_ && steps_.size() == 1) return convert(stored.parts[0].view(out.sizes()), out);
    // The earlier values go through small buffers, a few rows at a time.
    const std::int64_t length = out.size(1);
    const std::int64_t step = std::max<std::int64_t>(32 * kKiB / length, 1);
    for (std::int64_t row = 0; row < out.size(0); row += step) {
      const std::int64_t count = std::min(step, out.size(0) - row);
      const auto buffer = [&](at::ScalarType dtype) {
        return at::empty({count, length}, out.options().dtype(dtype));
      };
      const StoredRows some =
          narrow(stored, {stored.rows.begin + row, stored.rows.begin + row + count});
      at::Tensor values = before_ ? buffer(steps_[0]) : some.parts[0].view({count, length});
      if (before_) before_->decode(some, values);
      for (std::size_t i = 1; i < steps_.size(); ++i) {
        const at::Tensor next = buffer(steps_[i]);
        convert(std::exchange(values, next), next);
      }
      convert(values, out.narrow(0, row, count));
    }
  }

  [[nodiscard]] at::Tensor multiply(const at::Tensor& input,
                                    const StoredRows& stored) const override {
    if (before_ || steps_.size() > 1 || dtype_ != at::kFloat) return {};
    const at::Tensor& part = stored.parts[0];
    return multiply_halves(input,
                           part.dim() == 2 ? part : part.view({stored.rows.size(), input.size(1)}));
  }

 private:
  [[nodiscard]] static bool holds_all_values(at::ScalarType wide, at::ScalarType narrow) {
    return wide == narrow ||
           ((wide == at::kFloat || wide == at::kDouble) && c10::isFloatingType(narrow) &&
            dtype_byte_size(narrow) < dtype_byte_size(wide));
  }

  void convert(const at::Tensor& values, const at::Tensor& out) const {
    check_cast(values, out.scalar_type(), name_);
    out.copy_(values);
  }

  std::shared_ptr<const Codec> before_;
  /// The dtype of the values that `before_` or the part gives, then each that has rounded them.
  c10::SmallVector<at::ScalarType, 2> steps_;
  at::ScalarType dtype_;
  std::string name_;
};

/// The same stored bytes, whose values are cast each time that they are decoded.
[[nodiscard]] inline StoredWeight cast_at_use(StoredWeight weight, at::ScalarType dtype,
                                              const std::string& name) {
  if (dtype == weight.dtype) return weight;
  // A packed codec makes the first cast itself, and so keeps its fast products.
  if (!weight.is_packed() || weight.dtype != at::kFloat || !c10::isFloatingType(dtype))
    weight.codec = std::make_shared<CastCodec>(weight, dtype, name);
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
