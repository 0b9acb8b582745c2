#pragma once

// Carries out a plan: reads the resident set off to the side, then swaps every tensor at once.

#include <c10/core/DeviceGuard.h>

#include <filesystem>
#include <unordered_set>
#include <vector>

#include "bigtorch/detail/io/fill.h"
#include "bigtorch/detail/io/write.h"
#include "bigtorch/detail/plan/budgets.h"
#include "bigtorch/detail/plan/residency.h"
#include "bigtorch/detail/weight/weight.h"
#include "bigtorch/module/tensors.h"
#include "bigtorch/offload/report.h"

namespace bigtorch::detail {

/// What one tie group is to hold.
struct Incoming {
  Contents contents{};
  /// The dtype that ops see, if it is converted at each use.
  std::optional<at::ScalarType> compute_dtype{};
  bool mapped = false;
};

struct InstallOptions {
  /// Without it, disk entries become empty tensors that remember their source, and nothing is
  /// frozen or marked.
  bool dispatch = true;
  std::filesystem::path offload_folder{};
  Progress progress{};
};

/// Whether a read needs a staging buffer on its way.
[[nodiscard]] inline bool needs_staging(const Contents& contents) {
  if (!contents.source || contents.source->nbytes() == 0) return false;
  return contents.dtypes[0] != contents.source->scalar_type() ||
         (contents.is_in_file() && contents.source->verbatim() == nullptr);
}

class Installer {
 public:
  /// `incoming` is by node, for the owner of each tie group.
  Installer(const ModuleTree& tree, std::vector<Incoming> incoming, Residency plan,
            InstallOptions options)
      : tree_(tree),
        incoming_(std::move(incoming)),
        plan_(std::move(plan)),
        options_(std::move(options)),
        is_streamed_(tree.size()),
        values_(tree.size()) {
    for (const auto& cost : plan_.streamed) is_streamed_[cost.node] = true;
  }

  [[nodiscard]] LoadReport install() && {
    spill();
    // Before the resident set can take the last huge pages, without which direct reads are slower.
    std::optional<Arena> arena;
    if (!plan_.streamed.empty()) arena.emplace(plan_.main.device(), plan_.window);
    read();
    const auto counters = std::make_shared<LiveCounters>();
    counters->main = plan_.main;
    counters->bytes_beside_window = plan_.bytes;
    counters->bytes_beside_window[plan_.main] -= plan_.window;
    if (arena) stream(std::move(*arena), counters);

    LoadReport report{.device_map = device_map_of(tree_, plan_.placement),
                      .window_bytes = plan_.window,
                      .live_counters = counters};
    for (const int owner : tree_.owners()) {
      const bool away = is_streamed_[owner] || plan_.placement[owner].is_disk();
      (away ? report.streamed_bytes : report.resident_bytes) += tree_[owner].bytes();
      values_[owner] = dress(owner);
    }
    std::vector<Replacement> replacements;
    for (const int owner : tree_.owners())
      replacements.push_back({owner, values_[owner], incoming_[owner].contents.is_new});
    replace_groups(tree_, replacements);
    for (const auto& node : tree_.nodes()) {
      if (options_.dispatch && !node.is_module()) node.tensor.set_requires_grad(false);
    }
    return report;
  }

 private:
  /// Writes the disk entries that are in no file yet, to one that has no name.
  void spill() {
    std::vector<int> nodes = tree_.owners();
    std::erase_if(nodes, [&](int i) {
      const Contents& contents = incoming_[i].contents;
      return !plan_.placement[i].is_disk() || !contents.source || contents.is_in_file();
    });
    if (nodes.empty()) return;
    if (options_.offload_folder.empty()) {
      fail("'", tree_[nodes[0]].name,
           "' is placed on disk but is in no file: give an offload folder");
    }
    OutputFile file = OutputFile::anonymous(options_.offload_folder);
    TensorWriter writer;
    std::vector<std::int64_t> offsets;
    for (const int i : nodes) {
      file.append(std::string(round_up(file.size(), alignment(false)) - file.size(), '\0'));
      offsets.push_back(file.size());
      writer.append(file, {{tree_[i].name, incoming_[i].contents}});
    }
    const auto source = std::move(file).into_source();
    for (std::size_t n = 0; n < nodes.size(); ++n) {
      Contents& contents = incoming_[nodes[n]].contents;
      contents =
          Contents::of({contents.dtypes.back(),
                        {.file = source, .offset = offsets[n], .sizes = tree_[nodes[n]].sizes}});
    }
  }

  [[nodiscard]] bool is_pinned(int owner) const {
    return is_streamed_[owner] && plan_.main.is_accelerator();
  }

  /// The tensor's data, if that is already where and as the plan wants it.
  [[nodiscard]] at::Tensor in_place(int owner) const {
    const Contents& contents = incoming_[owner].contents;
    if (!contents.source || plan_.placement[owner].is_disk() || is_pinned(owner)) return {};
    const at::Tensor present = contents.source->in_memory();
    const bool fits = present.defined() && present.device() == plan_.placement[owner].device() &&
                      present.scalar_type() == contents.dtypes[0] && present.is_contiguous();
    return fits ? present : at::Tensor();
  }

  /// The accelerators that some parameter leaves. Its slab is freed only if the others leave it
  /// too.
  [[nodiscard]] std::unordered_set<c10::Device> vacated_devices() const {
    std::unordered_set<c10::Device> devices;
    for (const int owner : tree_.owners()) {
      const at::Tensor held = memory_held_by(tree_[owner].tensor);
      const bool in_slab =
          tree_[owner].is_parameter() && backing_of(held) != nullptr && !held.is_cpu();
      if (in_slab && !in_place(owner).defined()) devices.insert(held.device());
    }
    return devices;
  }

  /// Gives a value to each tensor that is kept in some device's memory.
  void read() {
    const auto vacated = vacated_devices();
    std::vector<ReadRequest> orders;
    std::vector<int> nodes;
    for (const int owner : tree_.owners()) {
      const Contents& contents = incoming_[owner].contents;
      if (!contents.source || plan_.placement[owner].is_disk()) continue;
      const c10::Device device = plan_.placement[owner].device();
      if (!vacated.contains(device)) values_[owner] = in_place(owner);
      if (values_[owner].defined()) continue;
      const bool mapped = incoming_[owner].mapped && device.is_cpu() && !is_pinned(owner);
      orders.push_back({&tree_[owner].name, contents.source.get(), contents.dtypes[0], device,
                        is_pinned(owner), mapped, tree_[owner].is_buffer()});
      nodes.push_back(owner);
    }
    // Pinning makes a context on the current device, which may not be one of the plan's.
    const c10::DeviceGuard on_main(plan_.main.device());
    const auto tensors = Filler(orders, plan_.staging).fill(options_.progress);
    for (std::size_t n = 0; n < nodes.size(); ++n) values_[nodes[n]] = tensors[n];
  }

  /// Opens the window, and gives each streamed weight its placeholder.
  void stream(Arena arena, const std::shared_ptr<LiveCounters>& counters) {
    std::vector<StreamedWeight> weights;
    std::int64_t on_disk = 0;
    for (const auto& cost : plan_.streamed) {
      Contents& contents = incoming_[cost.node].contents;
      if (values_[cost.node].defined())
        contents.source = std::make_shared<LazyTensor>(values_[cost.node]);
      if (contents.is_in_file()) on_disk += contents.source->nbytes();
      const LazyTensor& source = *contents.source;
      weights.push_back({tree_[cost.node].name, source.dim() == 0 ? source.unsqueeze(0) : source,
                         contents.dtypes[0], cost});
    }
    const bool roomy = less_headroom(available_ram()) > on_disk;
    const c10::Device device = plan_.main.device();
    const auto window =
        std::make_shared<Window>(std::move(weights), std::move(arena),
                                 Window::Options{device, plan_.staging, roomy}, counters);
    for (int index = 0; index < std::ssize(plan_.streamed); ++index) {
      const int node = plan_.streamed[index].node;
      const auto weight = offloaded(node);
      weight->window = window;
      weight->index = index;
      values_[node] = placeholder(weight, device);
    }
  }

  [[nodiscard]] std::shared_ptr<Offloaded> offloaded(int node) const {
    auto weight = std::make_shared<Offloaded>();
    weight->name = tree_[node].name;
    weight->source = incoming_[node].contents.source;
    weight->dtypes = incoming_[node].contents.dtypes;
    weight->compute_dtype = incoming_[node].compute_dtype;
    return weight;
  }

  /// The tensor that the model gets.
  [[nodiscard]] at::Tensor dress(int owner) const {
    const auto& node = tree_[owner];
    const Contents& contents = incoming_[owner].contents;
    if (!values_[owner].defined())
      return empty_tensor(node.sizes, contents.dtypes.back(), node.name, contents.source);
    if (is_streamed_[owner]) return values_[owner];
    at::Tensor value = cast_through(values_[owner], contents.dtypes, node.name);
    if (!options_.dispatch) return value;
    if (incoming_[owner].compute_dtype) {
      const auto weight = offloaded(owner);
      weight->source = std::make_shared<LazyTensor>(value);
      weight->dtypes = {value.scalar_type()};
      weight->held = value;
      return placeholder(weight, value.device());
    }
    if (value.is_cpu()) return value;
    if (node.is_parameter()) return anchored(value);
    mark(value);
    return value;
  }

  const ModuleTree& tree_;
  std::vector<Incoming> incoming_;
  Residency plan_;
  InstallOptions options_;
  std::vector<bool> is_streamed_;
  std::vector<at::Tensor> values_;
};

/// A plan in which every tensor is simply where it is put, for a model that is not dispatched.
[[nodiscard]] inline Residency plain_residency(const ModuleTree& tree,
                                               std::vector<Placement> placement) {
  Residency plan{.staging = kChunkBytes};
  plan.placement = with_ties_together(tree, std::move(placement));
  for (const int owner : tree.owners()) plan.bytes[plan.placement[owner]] += tree[owner].bytes();
  return plan;
}

}  // namespace bigtorch::detail
