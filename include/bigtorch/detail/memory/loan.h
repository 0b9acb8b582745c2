#pragma once

// Note [Order of waiting]
// An op waits for the window first and for scratch memory second, and once for each. With the
// weights of several pools, it takes them in the order of their addresses. So ops cannot deadlock.

#include <algorithm>
#include <optional>
#include <set>
#include <vector>

#include "bigtorch/detail/memory/offloaded.h"

namespace bigtorch::detail {

/// The stored bytes of some views of offloaded weights, ready on the current stream, and room to
/// decode them. The views share a pool and a device, and none is without elements.
class Loan {
 public:
  /// `decode_bytes` is the size of room(). `in_sequence` says that the view is one of a weight's
  /// blocks, which come in a fixed order. Throws BudgetError if the budget has no room for all
  /// that.
  Loan(c10::ArrayRef<at::Tensor> views, std::int64_t decode_bytes, bool in_sequence = false)
      : pool_(weight_of(views[0]).pool), device_(views[0].device()), decode_bytes_(decode_bytes) {
    for (const at::Tensor& view : views) {
      const WeightRows rows{weight_of(view).streamed, weight_of(view).rows_of(view)};
      if (rows.weight != nullptr &&
          std::find(wanted_.begin(), wanted_.end(), rows) == wanted_.end())
        wanted_.push_back(rows);
    }
    const std::int64_t bytes = footprint(wanted_, device_);
    const bool fits = wanted_.empty() || bytes <= pool_->window().capacity();
    room_offset_ = fits ? 0 : bytes;
    if (const std::int64_t scratch = room_offset_ + decode_bytes;
        scratch > 0 && scratch > pool_->scratch().room(device_)) {
      fail_for_room(views, std::max(bytes, decode_bytes));
    }
    if (wanted_.empty()) return;
    if (!fits) {
      read_past_window();
      return;
    }
    try {
      reserve(in_sequence);
    } catch (const CheckpointError&) {
      // The fault may have been that of a prefetch, and be over by now.
      stored_.clear();
      reserve(in_sequence);
    }
  }

  /// The rows that a view touches.
  [[nodiscard]] StoredRows stored(const at::Tensor& view) const {
    const Offloaded& weight = weight_of(view);
    const WeightRows rows{weight.streamed, weight.rows_of(view)};
    if (rows.weight == nullptr) return weight.readable.codec->narrow(weight.resident, rows.rows);
    return stored_[std::find(wanted_.begin(), wanted_.end(), rows) - wanted_.begin()];
  }

  /// The room that values() needs for a view.
  [[nodiscard]] static std::int64_t bytes_to_decode(const at::Tensor& view) {
    const Offloaded& weight = weight_of(view);
    if (!weight.readable.codec) return 0;
    const RowRange rows = weight.rows_of(view);
    return round_up(gap_before(weight, rows) + rows.size() * weight.readable.row_bytes(),
                    alignment(!weight.device.is_cpu()));
  }

  /// A view as an op must see it. `stored` has at least its rows. If the weight has a codec, they
  /// are decoded at that offset in the loan's room.
  [[nodiscard]] at::Tensor values(const at::Tensor& view, const StoredRows& stored,
                                  std::int64_t offset = 0) {
    const Offloaded& weight = weight_of(view);
    const StoredWeight& readable = weight.readable;
    c10::Storage memory = stored.parts[0].storage();
    std::int64_t first_row = stored.rows.begin;
    if (readable.codec) {
      const RowRange rows = weight.rows_of(view);
      check_invariant(offset + bytes_to_decode(view) <= decode_bytes_, "values fit their room");
      memory = sub_storage(scratch(), room_offset_ + offset + gap_before(weight, rows),
                           rows.size() * readable.row_bytes());
      readable.codec->decode(readable.codec->narrow(stored, rows),
                             view_of(memory, readable.dtype, {rows.size(), readable.row_length}));
      first_row = rows.begin;
    }
    const std::int64_t start = view.storage_offset() * view.element_size();
    const std::int64_t bytes = extent(view.sizes(), view.strides()) * view.element_size();
    return view_like(view,
                     sub_storage(memory, start - first_row * readable.row_bytes(), bytes,
                                 std::make_shared<Lent>()),
                     start);
  }

 private:
  /// Stands behind the tensors over a slot, which is not reused while any of them lives.
  struct SlotInUse : SubStorage {
    std::shared_ptr<Pool> pool;
    Slot* slot = nullptr;
    ~SlotInUse() override {
      if (slot != nullptr) pool->window().let_go(*slot);
    }
  };

  struct Running {
    Window* window = nullptr;
    Window::Reserved slots{};
    void finish() {
      if (window != nullptr) std::exchange(window, nullptr)->finish(slots);
    }
    ~Running() { finish(); }
  };

  /// Decoded rows get the alignment that they would have in an ordinary tensor.
  [[nodiscard]] static std::int64_t gap_before(const Offloaded& weight, RowRange rows) {
    return rows.begin * weight.readable.row_bytes() % alignment(!weight.device.is_cpu());
  }

  [[noreturn]] static void fail_for_room(c10::ArrayRef<at::Tensor> views, std::int64_t bytes) {
    std::set<std::string> names;
    for (const at::Tensor& view : views) names.insert(weight_of(view).name);
    fail<BudgetError>("one op needs ", join(names),
                      " at once, and the budget has no room for that. "
                      "Set min_window to at least ",
                      grouped(bytes), ", within max_memory");
  }

  void reserve(bool in_sequence) {
    running_.finish();
    c10::SmallVector<std::shared_ptr<SlotInUse>, 4> uses(wanted_.size());
    for (auto& use : uses) (use = std::make_shared<SlotInUse>())->pool = pool_;
    Window& window = pool_->window();
    running_.slots = window.reserve(wanted_, in_sequence);
    running_.window = &window;
    for (std::size_t i = 0; i < uses.size(); ++i) uses[i]->slot = running_.slots[i];
    for (const auto& use : uses) {
      pool_->await(use->slot->filling);
      stored_.push_back(use->slot->placed.in(window.memory(), use));
    }
  }

  /// An op that takes more than the plan expected gets the room that the budget has left.
  void read_past_window() {
    const c10::Storage& memory = scratch();
    if (!device_.is_cpu()) pool_->readers().follow_current_stream(device_);
    std::int64_t begin = 0;
    for (const WeightRows& rows : wanted_) {
      const PlacedRows placed(rows, begin, device_, Cache::kBypass);
      pool_->await(
          placed.read(memory, pool_->readers(), {.bytes_read = &pool_->counters()->bytes_read}));
      stored_.push_back(placed.in(memory, std::make_shared<SubStorage>()));
      begin += rows.footprint(device_);
      ++pool_->counters()->misses;
    }
  }

  /// Taken at first use, since a product on packed bytes needs none.
  [[nodiscard]] const c10::Storage& scratch() {
    if (!scratch_) scratch_.emplace(pool_->scratch(), device_, room_offset_ + decode_bytes_);
    return scratch_->memory();
  }

  std::shared_ptr<Pool> pool_;
  c10::Device device_;
  std::int64_t decode_bytes_;
  std::int64_t room_offset_ = 0;
  WantedRows wanted_;
  // In this order, so that a slot is never held but not running unless an op has kept it.
  Running running_;
  std::optional<Scratch::Buffer> scratch_;
  c10::SmallVector<StoredRows, 4> stored_;
};

}  // namespace bigtorch::detail
