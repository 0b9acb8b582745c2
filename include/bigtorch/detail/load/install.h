#pragma once

// Carries out a plan: reads the resident weights off to the side, then swaps every tensor at once.

#include <c10/core/DeviceGuard.h>

#include <filesystem>
#include <unordered_set>
#include <vector>

#include "bigtorch/detail/core/replace.h"
#include "bigtorch/detail/io/fill.h"
#include "bigtorch/detail/load/held_memory.h"
#include "bigtorch/detail/load/newcomer.h"
#include "bigtorch/detail/load/recurrent.h"
#include "bigtorch/detail/load/spill.h"
#include "bigtorch/detail/memory/anchored.h"
#include "bigtorch/detail/plan/preview.h"
#include "bigtorch/detail/ranks/load.h"
#include "bigtorch/offload/pool.h"
#include "bigtorch/offload/report.h"

namespace bigtorch::detail {

struct InstallOptions {
  /// Without it, disk entries become empty tensors that remember their source, and nothing is
  /// frozen or marked.
  bool dispatch = true;
  std::filesystem::path offload_folder{};
  Progress progress{};
  std::optional<MemoryPool> pool{};
  /// What summaries call the model. Default: its class.
  std::string name{};
  bool multiply_on_cpu = false;
  /// The model changes only once these have all read their weights.
  std::optional<Ranks> ranks{};
};

class Installer {
 public:
  /// `weights` is by node, for the owner of each tie group.
  Installer(const ModuleTree& tree, std::vector<PendingWeight> weights, Residency plan,
            InstallOptions options)
      : tree_(tree),
        owners_(tree.owners()),
        weights_(std::move(weights)),
        plan_(std::move(plan)),
        options_(std::move(options)),
        streamed_(tree.size()),
        kept_(tree.size()),
        values_(tree.size()) {
    for (const WeightCost& cost : plan_.streamed) streamed_[cost.node] = &cost;
    if (options_.dispatch && plan_.main.is_cpu()) return;
    // Only the CPU gains by intercepting a weight that has nothing to convert.
    for (PendingWeight& weight : weights_) {
      if (weight.compute_dtype == weight.dtype) weight.compute_dtype.reset();
    }
  }

  /// Fills in the report's map, sizes and counters.
  [[nodiscard]] LoadReport install(LoadReport report = {}) && {
    // This throws for a device that the machine lacks.
    for (const auto& [device, demand] : plan_.demands) (void)device.device();
    spill(tree_, plan_, options_.offload_folder, weights_);
    for (const int owner : owners_) put_in_memory_order(owner);
    const std::vector<int> to_read = keep_what_is_in_place();
    // Pinning opens a context on the current device, which may not be one of the plan's.
    const c10::DeviceGuard on_main(plan_.main.device());
    options_.pool ? enter_shared_pool() : make_own_pool();
    newcomer_->join(kept_, options_.name.empty() ? tree_[0].class_name : options_.name);
    newcomer_->member()->multiply_on_cpu = options_.multiply_on_cpu;
    read(to_read);
    if (options_.ranks) await_loads(*options_.ranks);

    std::vector<Replacement> replacements;
    replacements.reserve(owners_.size());
    for (const int owner : owners_)
      replacements.push_back({owner, tensor_for_model(owner), weights_[owner].is_new});
    PlanPreview figures = preview_of(tree_, plan_);
    report.device_map = std::move(figures.device_map);
    report.resident_bytes = figures.resident_bytes;
    report.streamed_bytes = figures.streamed_bytes;
    if (!plan_.streamed.empty()) report.window_bytes = pool().on(plan_.main).window.capacity();
    report.counters = LiveCounters(newcomer_->member()->tally);
    replace_groups(tree_, std::exchange(replacements, {}));
    for (const auto& node : tree_.nodes()) {
      if (options_.dispatch && !node.is_module()) node.tensor.set_requires_grad(false);
    }
    kept_.clear();
    values_.clear();
    flatten_recurrent_layers(tree_);
    return report;
  }

 private:
  [[nodiscard]] bool is_streamed(int owner) const { return streamed_[owner] != nullptr; }
  [[nodiscard]] bool is_movable(int owner) const {
    return is_streamed(owner) && streamed_[owner]->is_movable;
  }
  [[nodiscard]] Pool& pool() const { return *newcomer_->member()->pool; }
  [[nodiscard]] bool is_pinned(int owner) const {
    return is_streamed(owner) && plan_.main.is_accelerator();
  }

  [[nodiscard]] bool needs_placeholder(int owner) const {
    return is_streamed(owner) || weights_[owner].compute_dtype || kept_[owner]->codec ||
           weights_[owner].shares;
  }

  [[nodiscard]] Shape strides_for(int owner) const {
    const bool packed = kept_[owner] && kept_[owner]->is_packed();
    return packed ? kept_[owner]->strides() : kept_strides(tree_[owner].tensor);
  }

  /// Moves the stored weight to `kept_`, so that nothing else holds the old data.
  void put_in_memory_order(int owner) {
    StoredPtr& stored = kept_[owner] = std::move(weights_[owner].stored);
    if (!stored || stored->is_packed() || tree_[owner].tensor.is_contiguous()) return;
    stored = std::make_shared<StoredWeight>(StoredWeight::plain(
        to_memory_order(stored->parts[0].source, strides_for(owner)), stored->dtype));
  }

  /// Whether the data is already where and as the plan wants it.
  [[nodiscard]] bool is_in_place(int owner) const {
    if (!kept_[owner] || plan_.placement[owner].is_disk() || is_pinned(owner)) return false;
    const auto& parts = kept_[owner]->parts;
    return std::all_of(parts.begin(), parts.end(), [&](const Part& part) {
      const at::Tensor data = part.source.in_memory();
      return data.defined() && data.device() == plan_.placement[owner].device() &&
             data.scalar_type() == part.dtype && data.is_contiguous();
    });
  }

  /// Sorts the tensors into those that stay in place and those that leave their memory. Returns the
  /// ones that must be read into some device's memory.
  [[nodiscard]] std::vector<int> keep_what_is_in_place() {
    // A slab is freed only once all its weights have left, so if one does, the others move too.
    std::unordered_set<c10::Device> vacated;
    for (const int owner : owners_) {
      for (const at::Tensor& data : data_held_by(tree_[owner].tensor)) {
        const bool in_slab =
            tree_[owner].is_parameter() && !data.is_cpu() && backing_of(data) != nullptr;
        if (in_slab && !is_in_place(owner)) vacated.insert(data.device());
      }
    }
    std::vector<int> to_read;
    for (const int owner : owners_) {
      const Placement& place = plan_.placement[owner];
      const bool stays = is_in_place(owner) && !vacated.contains(place.device());
      if (!stays) leaving_.push_back(owner);
      if (kept_[owner] && !is_movable(owner))
        (stays || place.is_disk() ? unread_ : to_read).push_back(owner);
    }
    return to_read;
  }

  /// The old weights are kept until the new ones are whole, so that a failure changes nothing,
  /// unless both together would pass a budget.
  void make_own_pool() {
    constexpr std::int64_t kTolerated = 4 * kMiB;
    const DeviceBytes old = memory_held_by(tree_, leaving_);
    const bool tight = std::any_of(old.begin(), old.end(), [&](const auto& held) {
      const ByteSize* budget = plan_.budgets.find(held.first);
      return budget != nullptr && held.second + plan_.bytes[held.first] > *budget + kTolerated;
    });
    if (tight) release_old_weights();
    newcomer_.emplace(std::make_shared<Pool>(plan_), tree_, plan_);
  }

  /// The same holds where the model is in that pool already.
  void enter_shared_pool() {
    newcomer_.emplace(options_.pool->state(), tree_, plan_);
    const auto counted = memory_counted_in(pool(), tree_);
    DeviceBytes old;
    for (const auto& [member, held] : counted) {
      for (const auto& [device, bytes] : held) old[device] += bytes;
    }
    if (old.empty() || pool().has_room_for(plan_.demands) ||
        !pool().has_room_for(plan_.demands, old))
      return;
    for (const auto& [member, held] : counted) member->give_up(newcomer_->change(), held);
    release_old_weights();
  }

  void release_old_weights() {
    std::vector<Replacement> replacements;
    for (const int owner : leaving_)
      replacements.push_back({owner, empty_for(owner), weights_[owner].is_new});
    replace_groups(tree_, replacements);
  }

  /// Brings the data of these tensors into memory, and that of the movable ones that start there.
  void read(const std::vector<int>& owners) {
    std::vector<ReadRequest> requests;
    for (const int owner : owners) {
      const c10::Device device = plan_.placement[owner].device();
      // The others may be freed by themselves, which a slab would prevent.
      const bool in_slab =
          options_.dispatch && tree_[owner].is_parameter() && !is_recurrent(tree_, owner);
      for (const Part& part : kept_[owner]->parts) {
        requests.push_back({&tree_[owner].name, &part.source, part.dtype, device, is_pinned(owner),
                            weights_[owner].mapped && device.is_cpu() && !is_pinned(owner),
                            in_slab});
      }
    }
    newcomer_->add_requests(requests);
    std::vector<Lease>& leases = newcomer_->member()->leases;
    for (const int owner : owners_) {
      if (is_movable(owner) && plan_.placement[owner].is_disk()) unread_.push_back(owner);
    }
    for (const int owner : unread_)
      leases.push_back(pool().ledger()->lease(plan_.placement[owner], tree_[owner].bytes()));
    const auto tensors = Filler(requests, pool().readers(), leases).fill(options_.progress);
    auto tensor = tensors.begin();
    for (const int owner : owners) {
      if (!needs_placeholder(owner)) {
        values_[owner] = *tensor++;
        continue;
      }
      const auto resident = std::make_shared<StoredWeight>(*kept_[owner]);
      for (Part& part : resident->parts) part.source = LazyTensor(*tensor++);
      kept_[owner] = resident;
      if (is_streamed(owner)) newcomer_->streamed(owner)->stored = with_short_rows(*resident);
    }
    newcomer_->settle_in(tensor);
  }

  /// The tensor that the model gets, with `hollow` behind it.
  [[nodiscard]] at::Tensor without_data(int owner, const std::shared_ptr<Hollow>& hollow,
                                        c10::Device device) const {
    hollow->name = tree_[owner].name;
    hollow->stored = kept_[owner];
    hollow->sizes = tree_[owner].sizes;
    hollow->strides = strides_for(owner);
    hollow->compute_dtype = weights_[owner].compute_dtype;
    const at::ScalarType dtype = weights_[owner].visible_dtype();
    return marked_view(hollow_storage(hollow, byte_size(hollow->sizes, dtype), device), dtype,
                       hollow->sizes, hollow->strides);
  }

  [[nodiscard]] at::Tensor empty_for(int owner) const {
    return without_data(owner, std::make_shared<Empty>(), c10::kMeta);
  }

  [[nodiscard]] at::Tensor tensor_for_model(int owner) const {
    const auto& node = tree_[owner];
    const Placement& place = plan_.placement[owner];
    if (!kept_[owner] || (place.is_disk() && !is_streamed(owner))) return empty_for(owner);
    if (needs_placeholder(owner)) {
      const auto weight = std::make_shared<Offloaded>();
      const Placement& computes = is_streamed(owner) ? streamed_[owner]->device : place;
      weight->member = newcomer_->member();
      weight->pool = &pool();
      weight->device = computes.device();
      weight->place = &pool().on(computes);
      weight->streamed = newcomer_->streamed(owner);
      weight->op_elements = op_elements(tree_, owner);
      weight->shares = weights_[owner].shares;
      at::Tensor placeholder = without_data(owner, weight, weight->device);
      weight->prepare();
      return placeholder;
    }
    const at::Tensor data =
        values_[owner].defined() ? values_[owner] : kept_[owner]->parts[0].source.in_memory();
    at::Tensor value = view_of(data.storage(), data.scalar_type(), node.sizes, strides_for(owner),
                               data.storage_offset());
    const bool is_marked = options_.dispatch && !value.is_cpu();
    const std::shared_ptr<void> member = options_.pool ? newcomer_->member() : nullptr;
    if (node.is_parameter() && is_marked) return anchored(value, member);
    if (is_marked) mark(value);
    if (!node.is_parameter() || !member) return value;
    const auto counted = std::make_shared<Resident>();
    counted->member = member;
    return backed_by(counted, value, /*marked=*/false);
  }

  const ModuleTree& tree_;
  const std::vector<int> owners_;
  std::vector<PendingWeight> weights_;
  Residency plan_;
  InstallOptions options_;
  /// By node: its entry among the plan's streamed weights, or null.
  std::vector<const WeightCost*> streamed_;
  /// By node: its data, in the order of its memory.
  std::vector<StoredPtr> kept_;
  /// By node: the tensor that was read for it, if the model gets that itself.
  std::vector<at::Tensor> values_;
  /// The tensors whose present memory is not reused, and those with data that needs no reading.
  std::vector<int> leaving_;
  std::vector<int> unread_;
  std::optional<Newcomer> newcomer_;
};

}  // namespace bigtorch::detail
