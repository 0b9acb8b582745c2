#pragma once

// Note [Order of waiting]
// An op waits for these things in this order, and once for each: a change of its pool to end, room
// among the residents, its convoy, the window, and scratch memory. It holds no resident rows while
// it waits for its turn to make room among them. With the weights of several pools, it takes those
// in the order of their addresses. So ops cannot deadlock.

#include <algorithm>
#include <optional>
#include <set>
#include <vector>

#include "bigtorch/detail/memory/offloaded.h"
#include "bigtorch/detail/memory/promote.h"

namespace bigtorch::detail {

/// The stored bytes of some views of offloaded weights, ready on the current stream, and room to
/// decode them. The views share a pool and a device, and none is without elements.
class Loan {
 public:
  /// `decode_bytes` is the size of room(). `in_sequence` says that the view is one of a weight's
  /// blocks, which come in a fixed order. Throws BudgetError if the budget has no room for all
  /// that.
  Loan(c10::ArrayRef<at::Tensor> views, std::int64_t decode_bytes, bool in_sequence = false)
      : member_(weight_of(views[0]).member),
        pool_(*member_->pool),
        place_(*weight_of(views[0]).place),
        device_(views[0].device()),
        steady_(pool_.hold_steady()),
        decode_bytes_(decode_bytes) {
    for (const at::Tensor& view : views) {
      const Offloaded& weight = weight_of(view);
      const WeightRows rows{weight.streamed, weight.rows_of(view)};
      if (rows.weight != nullptr && std::ranges::count(items_, rows, &Item::rows) == 0)
        items_.push_back({weight.member, rows, weight.can_displace_others(rows.rows)});
    }
    find_residents();
    if (!fits_window() || (decode_bytes > 0 && decode_bytes > pool_.scratch().room(device_)))
      make_room(views);
    for (const Item& item : items_) {
      if (item.resident) place_.window.pass_by(item.rows, in_sequence);
    }
    if (room_offset_ > 0) {
      read_past_window();
      return;
    }
    try {
      reserve(in_sequence);
    } catch (const CheckpointError&) {
      // The fault may have been that of a prefetch, and be over by now.
      forget_slots();
      reserve(in_sequence);
    }
  }

  /// A slot is let go before its op ends, so it is never held but not running unless an op has kept
  /// it.
  ~Loan() { forget_slots(); }
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;

  /// At least the rows that a view touches, and just those if the weight has a codec.
  [[nodiscard]] StoredRows stored(const at::Tensor& view) const {
    const Offloaded& weight = weight_of(view);
    const WeightRows rows{weight.streamed, weight.rows_of(view)};
    const Item* item =
        rows.weight == nullptr ? nullptr : std::ranges::find(items_, rows, &Item::rows);
    if (item != nullptr && !item->resident) return item->stored;
    const StoredRows& more = item == nullptr ? weight.resident : item->resident->stored;
    return weight.readable.codec ? weight.readable.narrow(more, rows.rows) : more;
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
  /// Some rows of a streamed weight, which are either `resident` or `stored` for this op.
  struct Item {
    std::shared_ptr<Member> member;
    WeightRows rows;
    bool can_displace_others = false;
    Residents::Held resident{};
    StoredRows stored{};
  };

  /// Stands behind the tensors over a slot, which is not reused while any of them lives.
  struct SlotInUse : SubStorage {
    std::shared_ptr<Member> member;
    Window* window = nullptr;
    Slot* slot = nullptr;
    ~SlotInUse() override {
      if (slot != nullptr) window->let_go(*slot);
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

  void forget_slots() noexcept {
    for (Item& item : items_) item.stored.parts.clear();
  }

  void find_residents() {
    for (Item& item : items_) {
      item.resident = place_.residents.use(item.rows, stream_of(device_));
      if (item.resident) ++item.rows.weight->tally->resident_hits;
    }
  }

  [[nodiscard]] WantedRows missing() const {
    WantedRows rows;
    for (const Item& item : items_) {
      if (!item.resident) rows.push_back(item.rows);
    }
    return rows;
  }

  [[nodiscard]] bool fits_window() const {
    return footprint(missing(), device_) <= place_.window.capacity();
  }

  /// An op that takes more than the window or the scratch memory holds gets room from the
  /// residents.
  void make_room(c10::ArrayRef<at::Tensor> views) {
    for (Item& item : items_) {
      if (std::exchange(item.resident, nullptr)) --item.rows.weight->tally->resident_hits;
    }
    const WantedRows all = missing();
    const std::lock_guard turn(place_.residents.turn());
    find_residents();
    std::ranges::stable_sort(items_, std::greater(),
                             [](const Item& item) { return item.rows.bytes(); });
    for (Item& item : items_) {
      if (item.resident || !item.can_displace_others || fits_window()) continue;
      std::optional<Residents::Claim> earned = place_.residents.note_read(item.rows, 1);
      std::optional<Residents::Claim> room =
          earned ? std::move(earned) : claim(item.rows.resident_bytes(device_));
      if (!room) continue;
      ++item.rows.weight->tally->misses;
      const Residents::Held read = Arrival(item.rows, place_.residents, std::move(*room))
                                       .read(pool_.readers(), /*is_outsize=*/true);
      item.resident = place_.residents.use(item.rows, stream_of(device_), /*share=*/0);
    }
    room_offset_ = fits_window() ? 0 : footprint(missing(), device_);
    const std::int64_t bytes = room_offset_ + decode_bytes_;
    if (bytes == 0 || bytes <= pool_.scratch().room(device_)) return;
    std::optional<Residents::Claim> room = claim(bytes);
    if (!room) fail_for_room(views, std::max(footprint(all, device_), decode_bytes_));
    borrowed_room_.emplace(std::move(*room));
    borrowed_ = allocate(device_, bytes);
  }

  [[nodiscard]] std::optional<Residents::Claim> claim(std::int64_t bytes) {
    std::vector<Residents::Held> own;
    for (const Item& item : items_) own.push_back(item.resident);
    return place_.residents.claim(bytes, own);
  }

  void reserve(bool in_sequence) {
    running_.finish();
    const WantedRows wanted = missing();
    if (wanted.empty()) return;
    c10::SmallVector<std::shared_ptr<SlotInUse>, 4> uses;
    for (const WeightRows& rows : wanted) {
      uses.push_back(std::make_shared<SlotInUse>());
      uses.back()->member = item_for(rows).member;
      uses.back()->window = &place_.window;
    }
    const auto ask = [&](int riders) {
      running_.slots = place_.window.reserve(wanted, in_sequence, riders);
      running_.window = &place_.window;
      for (std::size_t i = 0; i < uses.size(); ++i) uses[i]->slot = running_.slots[i].slot;
    };
    const auto* shared = std::ranges::find_if(wanted, [&](const WeightRows& rows) {
      return rows.weight->cost.use == Use::kEveryPass && (in_sequence || rows.is_whole()) &&
             rows.bytes() >= kSmallBytes;
    });
    shared == wanted.end() ? ask(1) : item_for(*shared).member->convoy.travel(*shared, ask);
    for (std::size_t i = 0; i < uses.size(); ++i) {
      const Slot& slot = *uses[i]->slot;
      wanted[i].weight->tally->stall([&] { return pool_.readers().wait(slot.filling); });
      const StoredRows& stored = item_for(wanted[i]).stored =
          slot.placed.in(place_.window.memory(), uses[i]);
      note_window_use(pool_, place_, running_.slots[i], stored);
    }
  }

  [[nodiscard]] Item& item_for(const WeightRows& rows) {
    return *std::ranges::find(items_, rows, &Item::rows);
  }

  /// An op that takes more than the plan expected gets the room that the budget has left.
  void read_past_window() {
    const c10::Storage& memory = scratch();
    if (!device_.is_cpu()) pool_.readers().follow_current_stream(device_);
    std::int64_t begin = 0;
    for (const WeightRows& rows : missing()) {
      const PlacedRows placed(rows, begin, device_, Cache::kBypass);
      const Readers::Ticket job = placed.read(memory, pool_.readers(), {});
      rows.weight->tally->stall([&] { return pool_.readers().wait(job); });
      item_for(rows).stored = placed.in(memory, std::make_shared<SubStorage>());
      begin += rows.footprint(device_);
      ++rows.weight->tally->misses;
    }
  }

  /// Taken at first use, since a product on packed bytes needs none.
  [[nodiscard]] const c10::Storage& scratch() {
    if (borrowed_) return borrowed_;
    if (!scratch_) scratch_.emplace(pool_.scratch(), device_, room_offset_ + decode_bytes_);
    return scratch_->memory();
  }

  std::shared_ptr<Member> member_;
  Pool& pool_;
  PoolDevice& place_;
  c10::Device device_;
  std::shared_lock<OpGate> steady_;
  std::int64_t decode_bytes_;
  std::int64_t room_offset_ = 0;
  c10::SmallVector<Item, 2> items_;
  Running running_;
  std::optional<Scratch::Buffer> scratch_;
  /// It stands in for scratch memory that is too small.
  std::optional<Residents::Claim> borrowed_room_;
  c10::Storage borrowed_;
};

}  // namespace bigtorch::detail
