#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <vector>

#include "bigtorch/module/sizes.h"

namespace bigtorch::detail {

/// The room that a main device keeps for the largest layer still to be placed.
///
/// accelerate looks for that layer again only after a split, or once every layer of the size it
/// last found has had its turn. Its maps depend on this timing, so it is kept, with a count of
/// sizes in place of the search.
class LayerReserve {
 public:
  LayerReserve(const ModuleTree& tree, const std::vector<std::int64_t>& sizes,
               const std::vector<std::string>& no_split)
      : tree_(tree), sizes_(sizes), layers_(layers_of(tree, no_split)), turn_(tree.size(), -1) {
    for (const int layer : layers_) bytes_ = std::max(bytes_, sizes[layer]);
    for (const int layer : layers_) awaited_ += sizes[layer] == bytes_ ? 1 : 0;
    add(0);
  }

  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

  void add(int node) { count(node, 1); }
  void remove(int node) { count(node, -1); }

  /// Removes the node whose turn it is.
  void begin_turn(int node) {
    remove(node);
    for_each_layer(node, [&](int layer) {
      const bool was_counted = search_ == 0 || tree_[layer].is_module();
      if (was_counted && turn_[layer] != search_ && sizes_[layer] == bytes_) --awaited_;
    });
    if (awaited_ == 0) search();
    for_each_layer(node, [&](int layer) { turn_[layer] = search_; });
  }

  void search() {
    ++search_;
    bytes_ = pending_.empty() ? 0 : pending_.begin()->first;
    awaited_ = pending_.empty() ? 0 : pending_.begin()->second;
  }

 private:
  template <class Visit>
  void for_each_layer(int node, const Visit& visit) const {
    auto layer = std::lower_bound(layers_.begin(), layers_.end(), node);
    for (; layer != layers_.end() && *layer < tree_[node].end; ++layer) visit(*layer);
  }

  void count(int node, int change) {
    for_each_layer(node, [&](int layer) {
      if (!tree_[layer].is_module()) return;
      if ((pending_[sizes_[layer]] += change) == 0) pending_.erase(sizes_[layer]);
    });
  }

  const ModuleTree& tree_;
  const std::vector<std::int64_t>& sizes_;
  std::vector<int> layers_;
  /// How many pending layers have each size.
  std::map<std::int64_t, int, std::greater<>> pending_;
  /// The search during which each layer last had a turn.
  std::vector<int> turn_;
  int search_ = 0;
  int awaited_ = 0;
  std::int64_t bytes_ = 0;
};

}  // namespace bigtorch::detail
