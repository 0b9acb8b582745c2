#pragma once

#include <algorithm>
#include <list>
#include <optional>
#include <set>
#include <vector>

#include "bigtorch/detail/core/ties.h"
#include "bigtorch/detail/plan/budgets.h"
#include "bigtorch/detail/plan/reserve.h"
#include "bigtorch/plan/infer.h"

namespace bigtorch::detail {

/// Walks a queue of modules: the first is placed if it fits with its tied partners, else something
/// is split, else the next device starts.
class SequentialPlanner {
 public:
  SequentialPlanner(const ModuleTree& tree, const InferOptions& options)
      : tree_(tree),
        options_(options),
        budgets_(budgets_or_default(options.max_memory)),
        sizes_(node_sizes(tree, options.dtype, options.special_dtypes)),
        reserve_(tree, sizes_, options.no_split_module_classes),
        groups_(tied_groups(tree)),
        group_of_(tree.size(), -1),
        position_(tree.size()) {
    for (int g = 0; g < std::ssize(groups_); ++g) {
      for (const int member : groups_[g]) group_of_[member] = g;
    }
    for (const int member : tree.members(0))
      position_[member] = queue_.insert(queue_.end(), member);
  }

  [[nodiscard]] DeviceMap plan() && {
    for (const auto& [device, budget] : budgets_) {
      if (!device.is_disk()) fill(device, budget);
    }
    std::int64_t on_disk = 0;
    while (!queue_.empty()) {
      const Bundle rest = bundle(queue_.front());
      for (const int node : rest.nodes) on_disk += sizes_[node];
      place(rest, Placement::disk());
    }
    check_disk_budget(budgets_, on_disk);
    if (options_.on_warning && !options_.offload_buffers) warn_if_buffers_fit_no_gpu();
    return options_.clean_result ? clean_device_map(map_) : std::move(map_);
  }

 private:
  /// A node, then all that ties force onto the same device.
  struct Bundle {
    std::vector<int> nodes;
    std::int64_t bytes = 0;
  };

  /// Buffers that are not offloaded stay on the GPU, even where their module's weights do not.
  void warn_if_buffers_fit_no_gpu() const {
    const std::vector<Placement> placement = resolve(tree_, map_);
    DeviceBytes used;
    std::int64_t buffers = 0;
    for (const int i : tree_.owners()) {
      used[placement[i]] += sizes_[i];
      if (tree_[i].is_buffer() && !placement[i].is_accelerator()) buffers += sizes_[i];
    }
    std::optional<std::int64_t> most_room;
    for (const auto& [device, budget] : budgets_) {
      if (device.is_accelerator())
        most_room = std::max(most_room.value_or(0), budget - used[device]);
    }
    if (!most_room || buffers <= *most_room) return;
    options_.on_warning(text("the buffers of offloaded modules need ", grouped(buffers),
                             " bytes on a GPU, but none has more than ", grouped(*most_room),
                             " left. Set offload_buffers, here and in the load"));
  }

  void fill(Placement device, std::int64_t budget) {
    const bool is_main = device.is_cpu() || device == budgets_.begin()->first;
    std::int64_t used = 0;
    std::set<int> promoted;
    while (!queue_.empty()) {
      const int node = queue_.front();
      reserve_.begin_turn(node);
      const std::int64_t room = budget - used - (is_main ? reserve_.bytes() : 0);
      const Bundle wanted = bundle(node);
      if (wanted.bytes <= room) {
        used += wanted.bytes;
        place(wanted, device);
        continue;
      }
      reserve_.add(node);
      if (split_something(wanted, room)) continue;
      if (used > 0 || !options_.fallback_allocation) return;
      if (!promote(budget - std::max(reserve_.bytes(), wanted.bytes), promoted)) return;
    }
  }

  void place(const Bundle& bundle, Placement device) {
    for (const int node : bundle.nodes) {
      map_.set(tree_[node].name, device);
      if (node != bundle.nodes[0] && !device.is_disk()) reserve_.remove(node);
      dequeue(node);
    }
  }

  /// The queued node that holds `tensor`, once the modules above `beside` are split.
  [[nodiscard]] int holder(int tensor, int beside) const {
    int node = tensor;
    while (!position_[node] && !tree_.contains(tree_[node].parent, beside))
      node = tree_[node].parent;
    return node;
  }

  [[nodiscard]] Bundle bundle(int node) const {
    Bundle result{{node}};
    std::set<int> seen_nodes{node};
    std::set<int> seen_groups;
    // accelerate counts a partner once for each tie to it. Equal maps need the same overestimate.
    std::int64_t estimate = sizes_[node];
    for (std::size_t next = 0; next < result.nodes.size(); ++next) {
      const int current = result.nodes[next];
      result.bytes += sizes_[current];
      std::set<int> groups;
      for (int i = current; i < tree_[current].end; ++i) {
        if (group_of_[i] >= 0 && seen_groups.insert(group_of_[i]).second)
          groups.insert(group_of_[i]);
      }
      for (const int group : groups) {
        for (const int tensor : groups_[group]) {
          if (tree_.contains(current, tensor)) continue;
          const int partner = holder(tensor, node);
          if (seen_nodes.insert(partner).second) result.nodes.push_back(partner);
          if (next == 0 && tree_[tensor].is_parameter())
            estimate += sizes_[partner] - sizes_[tensor];
        }
      }
    }
    result.bytes = std::max(result.bytes, estimate);
    return result;
  }

  /// Splits a partner if the node alone would fit, else the node itself.
  bool split_something(const Bundle& bundle, std::int64_t room) {
    const int node = bundle.nodes[0];
    auto choice = bundle.nodes.end();
    if (sizes_[node] <= room) {
      choice = std::find_if(bundle.nodes.begin() + 1, bundle.nodes.end(),
                            [&](int partner) { return splittable(partner); });
    }
    if (choice == bundle.nodes.end() && sizes_[node] >= room && splittable(node)) {
      choice = bundle.nodes.begin();
    }
    if (choice == bundle.nodes.end()) return false;
    split(*choice);
    reserve_.search();
    return true;
  }

  /// Moves to the front the first later node that fits in `limit`.
  bool promote(std::int64_t limit, std::set<int>& promoted) {
    for (auto queued = std::next(queue_.begin()); queued != queue_.end(); ++queued) {
      for (int node = *queued; node < tree_[*queued].end;) {
        const bool is_own_buffer = node != *queued && tree_[node].is_buffer();
        if (is_own_buffer || bundle(node).bytes > limit || !promoted.insert(node).second) {
          node = splittable(node) ? node + 1 : tree_[node].end;
          continue;
        }
        while (!position_[node]) split(holder(node, 0));
        queue_.splice(queue_.begin(), queue_, *position_[node]);
        return true;
      }
    }
    return false;
  }

  [[nodiscard]] bool splittable(int node) const {
    return is_splittable(tree_, node, options_.no_split_module_classes);
  }

  void split(int node) {
    for (const int member : tree_.members(node)) {
      position_[member] = queue_.insert(*position_[node], member);
    }
    dequeue(node);
  }

  void dequeue(int node) {
    queue_.erase(*position_[node]);
    position_[node].reset();
  }

  const ModuleTree& tree_;
  const InferOptions& options_;
  MaxMemory budgets_;
  std::vector<std::int64_t> sizes_;
  LayerReserve reserve_;
  std::vector<std::vector<int>> groups_;
  std::vector<int> group_of_;
  std::list<int> queue_;
  std::vector<std::optional<std::list<int>::iterator>> position_;
  DeviceMap map_;
};

}  // namespace bigtorch::detail
