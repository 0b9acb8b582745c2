#pragma once

// The steps of a load: match keys, choose dtypes, plan, install.

#include <vector>

#include "bigtorch/checkpoint/checkpoint.h"
#include "bigtorch/detail/init/guards.h"
#include "bigtorch/detail/load/install.h"
#include "bigtorch/detail/load/match.h"
#include "bigtorch/detail/load/match_checkpoint.h"
#include "bigtorch/detail/ops/product.h"
#include "bigtorch/offload/load_options.h"

namespace bigtorch::detail {

/// What the model's tensors hold now.
[[nodiscard]] inline std::vector<Incoming> present_contents(const ModuleTree& tree) {
  require_no_init_guard();
  std::vector<Incoming> incoming(tree.size());
  for (const int owner : tree.owners()) {
    incoming[owner].contents = contents_of(tree[owner].tensor);
    if (const auto* weight = backing_as<Offloaded>(tree[owner].tensor)) {
      incoming[owner].compute_dtype = weight->compute_dtype;
    }
  }
  return incoming;
}

/// Fills in what a plan must know of the weights, and gives the tree their stored dtypes.
inline void describe_incoming(ModuleTree& tree, const std::vector<Incoming>& incoming,
                              bool offload_buffers, PlanRequest& request) {
  for (const int owner : tree.owners()) {
    const auto& node = tree[owner];
    const auto& [contents, compute_dtype, mapped] = incoming[owner];
    const auto widest = [](at::ScalarType a, at::ScalarType b) {
      return dtype_byte_size(a) < dtype_byte_size(b);
    };
    tree.assume_dtype(owner,
                      *std::max_element(contents.dtypes.begin(), contents.dtypes.end(), widest));
    if (!contents.source || (node.is_buffer() && !offload_buffers)) request.fixed.insert(owner);
    if (mapped) request.mapped.insert(owner);
    request.converts = request.converts || needs_staging(contents);
    if (!compute_dtype) continue;
    // Products convert block by block; other ops convert a weight whole.
    const std::int64_t converted = byte_size(node.sizes, *compute_dtype);
    request.scratch =
        std::max(request.scratch,
                 node.sizes.size() == 2 ? std::min(converted, kConvertedBlockBytes) : converted);
  }
}

class Loader {
 public:
  Loader(ModuleRef model, const CheckpointLocation& location, const LoadOptions& options)
      : options_(options),
        tree_(model),
        incoming_(present_contents(tree_)),
        match_(match_checkpoint(tree_, location, options)) {
    for (const auto& dtype : {options.dtype, options.compute_dtype}) {
      if (dtype && !c10::isFloatingType(*dtype))
        fail(dtype_name(*dtype), " is not a floating dtype");
    }
    for (const int owner : tree_.owners()) choose_contents(owner);
  }

  [[nodiscard]] LoadReport load_and_dispatch() && {
    const DeviceBytes replaced = replaced_bytes();
    const bool unlimited = options_.device_map.map() && options_.max_memory.empty();
    PlanRequest request{
        .device_map = options_.device_map,
        .max_memory = unlimited ? MaxMemory() : budgets_or_default(options_.max_memory, replaced),
        .no_split_module_classes = options_.no_split_module_classes,
        .expert_modules = options_.expert_modules,
        .min_window = options_.min_window};
    describe_incoming(tree_, incoming_, options_.offload_buffers, request);
    for (const int owner : tree_.owners()) {
      if (!incoming_[owner].contents.is_in_file() && options_.offload_folder.empty())
        request.fixed.insert(owner);
    }
    Residency plan = ResidencyPlanner(tree_, request).plan();
    for (const auto& [device, bytes] : plan.bytes) {
      if (!device.is_disk()) (void)device.device();
    }
    if (must_release_first(replaced, plan, request.max_memory)) release_old_weights();
    return install(std::move(plan), /*dispatch=*/true);
  }

  [[nodiscard]] LoadReport load_in_place() && {
    const auto& map = options_.device_map.map();
    if (options_.compute_dtype ||
        options_.device_map.strategy() != DeviceMapOption::Strategy::kAuto ||
        !options_.max_memory.empty()) {
      fail("a strategy, max_memory and compute_dtype need load_checkpoint_and_dispatch");
    }
    std::vector<Placement> placement =
        map ? resolve(tree_, *map) : std::vector<Placement>(tree_.size());
    for (int i = 0; i < tree_.size(); ++i) {
      const auto& node = tree_[i];
      if (node.is_module()) continue;
      if (!map && is_offloaded(node.tensor)) {
        fail("'", node.name,
             "' is offloaded: reload a dispatched model with load_checkpoint_and_dispatch");
      }
      if (!map && !node.tensor.is_meta()) placement[i] = node.tensor.device();
      const bool stays = node.is_buffer() && (!options_.offload_buffers ||
                                              !incoming_[node.owner].contents.is_in_file());
      if (placement[i].is_disk() && stays) placement[i] = Placement::cpu();
      tree_.assume_dtype(i, incoming_[node.owner].contents.dtypes.back());
    }
    return install(plain_residency(tree_, std::move(placement)), /*dispatch=*/false);
  }

 private:
  void choose_contents(int owner) {
    const auto& node = tree_[owner];
    const LazyTensor* source = match_.sources[owner] ? &*match_.sources[owner] : nullptr;
    Incoming& incoming = incoming_[owner];
    if (source == nullptr && node.is_buffer()) return;
    if (source != nullptr) incoming = {Contents::of(*source)};
    const at::ScalarType stored = source != nullptr ? source->scalar_type() : node.dtype;
    at::ScalarType dtype = node.dtype;
    const bool keeps_dtype = node.is_buffer() && was_computed_in_constructor(node.tensor);
    if (!keeps_dtype && c10::isFloatingType(dtype) && dtype != at::kFloat4_e2m1fn_x2) {
      if ((options_.use_checkpoint_dtype || options_.compute_dtype) && c10::isFloatingType(stored))
        dtype = stored;
      dtype = keeps_fp32(owner) ? at::kFloat : options_.dtype.value_or(dtype);
      const auto compute = keeps_fp32(owner) ? std::nullopt : options_.compute_dtype;
      const bool convert_at_use =
          node.is_parameter() && source != nullptr && node.sizes.size() > 1 && source->nbytes() > 0;
      if (compute && *compute != dtype && convert_at_use) incoming.compute_dtype = compute;
      if (compute && !convert_at_use) dtype = *compute;
    }
    incoming.contents.cast_to(dtype);
    incoming.contents.is_new = source != nullptr;
    incoming.mapped = options_.mmap && source != nullptr && can_map(*source, dtype);
  }

  [[nodiscard]] bool keeps_fp32(int owner) const {
    for (const auto& part : options_.keep_in_fp32_modules) {
      for (const int i : tree_.group(owner)) {
        if (has_components(tree_[i].name, part)) return true;
      }
    }
    return false;
  }

  /// Bytes on each device that this load replaces.
  [[nodiscard]] DeviceBytes replaced_bytes() const {
    DeviceBytes bytes;
    for (const int owner : tree_.owners()) {
      if (!match_.sources[owner]) continue;
      const at::Tensor held = memory_held_by(tree_[owner].tensor);
      if (held.defined()) bytes[held.device()] += static_cast<std::int64_t>(held.nbytes());
    }
    return bytes;
  }

  /// Old weights are kept until the new ones are whole, unless that would break a budget badly.
  [[nodiscard]] static bool must_release_first(const DeviceBytes& replaced, const Residency& plan,
                                               const MaxMemory& budgets) {
    return std::any_of(replaced.begin(), replaced.end(), [&](const auto& old) {
      const ByteSize* budget = budgets.find(old.first);
      const auto planned = plan.bytes.find(old.first);
      return budget != nullptr && planned != plan.bytes.end() &&
             old.second + planned->second > *budget + 64 * kMiB;
    });
  }

  void release_old_weights() {
    for (const int owner : tree_.owners()) {
      const auto& node = tree_[owner];
      if (!match_.sources[owner]) continue;
      replace_groups(tree_, {{owner, empty_tensor(node.sizes, node.tensor.scalar_type(), node.name),
                              /*has_new_values=*/false}});
    }
  }

  [[nodiscard]] LoadReport install(Residency plan, bool dispatch) {
    LoadReport report = Installer(tree_, std::move(incoming_), std::move(plan),
                                  {dispatch, options_.offload_folder, options_.progress})
                            .install();
    report.unused_keys = std::move(match_.report.unused_keys);
    report.missing_keys = std::move(match_.report.missing_keys);
    report.kept_buffers = std::move(match_.report.kept_buffers);
    report.prefix_change = std::move(match_.report.prefix_change);
    return report;
  }

  const LoadOptions& options_;
  ModuleTree tree_;
  std::vector<Incoming> incoming_;
  Match match_;
};

}  // namespace bigtorch::detail
