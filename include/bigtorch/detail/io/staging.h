#pragma once

#include <memory>
#include <optional>

#include "bigtorch/detail/core/event.h"
#include "bigtorch/detail/core/ledger.h"
#include "bigtorch/detail/core/storage.h"

namespace bigtorch::detail {

/// One reader's buffer, for bytes that cannot be read straight into place: those that are cast,
/// rearranged or sent to an accelerator. It takes memory at its first use.
class Staging {
 public:
  Staging(std::shared_ptr<Ledger> ledger, std::int64_t capacity)
      : ledger_(std::move(ledger)), capacity_(capacity) {}
  ~Staging() {
    if (copied_) clean_up([&] { copied_->synchronize(); });
  }
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  /// The most that a chunk should span, which leaves room for its phase in a large buffer.
  [[nodiscard]] static std::int64_t payload(std::int64_t capacity) {
    return capacity > kDirectReadBytes ? capacity - kPage : capacity;
  }

  /// Room for `bytes`, which starts `phase` bytes into a page if that fits too. It waits until the
  /// last copy out of the buffer has ended. See Note [Alignment].
  [[nodiscard]] c10::Storage acquire(std::int64_t bytes, std::int64_t phase, bool pinned) {
    await_copy();
    if (!buffer_) lease_ = ledger_->lease(Placement::cpu(), capacity_);
    if (!buffer_ || (pinned && !pinned_)) {
      buffer_ = pinned ? allocate_pages(capacity_, pinned) : allocate_ram(capacity_);
      pinned_ = pinned;
    }
    return sub_storage(buffer_, phase + bytes <= capacity_ ? phase : 0, bytes);
  }

  /// Frees the buffer. The next one has that capacity.
  void reset(std::int64_t capacity) {
    await_copy();
    buffer_ = {};
    lease_ = {};
    capacity_ = capacity;
  }

  /// Marks the buffer busy until the stream has run what it now holds.
  void release_after(const c10::Stream& stream) { copied_.emplace(stream); }

  [[nodiscard]] Ledger& ledger() const { return *ledger_; }

 private:
  void await_copy() {
    if (copied_) copied_->synchronize();
    copied_.reset();
  }

  std::shared_ptr<Ledger> ledger_;
  std::int64_t capacity_;
  Lease lease_;
  c10::Storage buffer_;
  bool pinned_ = false;
  std::optional<Event> copied_;
};

}  // namespace bigtorch::detail
