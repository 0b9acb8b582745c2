#pragma once

#include <memory>

#include "bigtorch/detail/memory/member.h"
#include "bigtorch/detail/weight/hollow.h"

namespace bigtorch::detail {

/// Stands behind a weight that reports its execution device and has no values there. Views of it
/// stay lazy, and an op that computes with one borrows the values: see Loan.
struct Offloaded : Hollow {
  std::shared_ptr<Member> member;
  /// The member's pool, the device that computes with it, and what the pool has there.
  Pool* pool = nullptr;
  c10::Device device = c10::kCPU;
  PoolDevice* place = nullptr;
  /// Null if the parts are resident for good, and only their decoding is left for each use.
  const StreamedWeight* streamed = nullptr;
  /// The elements that an op on it is likely to take, with those of a bias or the like.
  std::int64_t op_elements = 0;
  /// Null unless ranks multiply it together.
  SharesPtr shares;

  /// `stored` with short rows, and with the cast to compute_dtype. It is what ops read.
  StoredWeight readable;
  /// All the rows of `readable`, if they are resident.
  StoredRows resident;

  /// Derives the last two members from the others.
  void prepare() {
    readable = cast_at_use(with_short_rows(*stored), compute_dtype.value_or(stored->dtype), name);
    if (streamed != nullptr) return;
    resident.rows = readable.all_rows();
    for (const Part& part : readable.parts)
      resident.parts.push_back(part.rows(part.all_rows()).in_memory());
  }

  /// The rows that a view touches, whatever its dtype.
  [[nodiscard]] RowRange rows_of(const at::Tensor& view) const {
    const std::int64_t begin = view.storage_offset() * view.element_size();
    const std::int64_t end = begin + extent(view.sizes(), view.strides()) * view.element_size();
    const RowRange rows{begin / readable.row_bytes(), (end - 1) / readable.row_bytes() + 1};
    if (rows.end > readable.all_rows().end) fail("a view reaches past the end of ", label());
    return rows;
  }

  /// Whether the window can hold the rows at once.
  [[nodiscard]] bool fits_window(RowRange rows) const {
    return streamed == nullptr ||
           WeightRows{streamed, rows}.footprint(device) <= place->window.capacity();
  }

  /// Whether rows that do not fit the window can be had at once all the same, by becoming resident.
  /// This does not depend on what is resident now, and so neither does any result.
  [[nodiscard]] bool can_displace_others(RowRange rows) const {
    const WeightRows wanted{streamed, rows};
    return streamed != nullptr && streamed->follows_use && wanted.can_stay() &&
           wanted.resident_bytes(device) <= place->residents.capacity();
  }

  /// The elements in a block, for an op that goes by blocks. It is a quarter of the window, so that
  /// more blocks can be on their way.
  [[nodiscard]] std::int64_t window_block() const {
    const std::int64_t elements = c10::multiply_integers(sizes);
    if (streamed == nullptr) return elements;
    const double share =
        static_cast<double>(place->window.capacity()) / 4 / static_cast<double>(readable.bytes());
    return static_cast<std::int64_t>(share * static_cast<double>(elements));
  }

  [[nodiscard]] std::string refusal() const override {
    return label() +
           " is offloaded and has no data pointer. Save it with bigtorch::save_model, read it with "
           "clone(), or make it real with bigtorch::align_module_device";
  }

 private:
  [[nodiscard]] std::shared_ptr<Hollow> cast(at::ScalarType dtype) const override {
    auto result = std::make_shared<Offloaded>();
    describe_cast(*result, dtype);
    result->member = member;
    result->pool = pool;
    result->place = place;
    result->device = device;
    result->streamed = streamed;
    result->op_elements = op_elements;
    result->shares = shares;
    result->prepare();
    // The plan knew nothing of this cast, so it left no room for its values.
    const bool by_blocks = !fits_window(readable.all_rows()) ||
                           (sizes.size() == 2 && (compute_dtype || readable.is_packed()));
    const std::int64_t element = dtype_byte_size(dtype);
    const std::int64_t block = std::max(std::min(window_block() * element, kDecodedBlockBytes),
                                        3 * result->readable.row_bytes());
    const std::int64_t whole = op_elements * element;
    pool->scratch().make_room(&member->model, device,
                              decoding_footprint(by_blocks ? std::min(whole, block) : whole));
    return result;
  }
};

[[nodiscard]] inline bool is_placeholder(const at::Tensor& tensor) {
  return backing_as<Offloaded>(tensor) != nullptr;
}

/// The weight behind a tensor for which is_placeholder is true.
[[nodiscard]] inline const Offloaded& weight_of(const at::Tensor& view) {
  return *backing_as<Offloaded>(view);
}

}  // namespace bigtorch::detail
