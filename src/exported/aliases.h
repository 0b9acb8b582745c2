#pragma once

#include <vector>

#include "exported/graph.h"

namespace bigtorch::detail {

/// Groups the slots that may share memory, and records what ops do to each group.
class AliasGroups {
 public:
  enum Fact : std::uint8_t {
    kWritten = 1,
    /// An op such as as_strided depends on how it lies in memory.
    kLayoutMatters = 2,
    kIsInput = 4,
  };

  void add_slot() { members_.push_back({static_cast<SlotIndex>(members_.size())}); }

  void join(SlotIndex a, SlotIndex b) {
    if (a == kNoSlot || b == kNoSlot) return;
    Member& kept = members_[root(a)];
    Member& merged = members_[root(b)];
    kept.facts |= merged.facts;
    merged.parent = kept.parent;
  }

  void note(SlotIndex slot, Fact fact) {
    if (slot != kNoSlot) members_[root(slot)].facts |= fact;
  }

  [[nodiscard]] bool has(SlotIndex slot, Fact fact) {
    return slot != kNoSlot && (members_[root(slot)].facts & fact) != 0;
  }

 private:
  struct Member {
    SlotIndex parent = 0;
    std::uint8_t facts = 0;
  };

  SlotIndex root(SlotIndex slot) {
    while (members_[slot].parent != slot)
      slot = members_[slot].parent = members_[members_[slot].parent].parent;
    return slot;
  }

  std::vector<Member> members_;
};

}  // namespace bigtorch::detail
