#pragma once

#include <filesystem>
#include <vector>

#include "bigtorch/detail/plan/residency.h"
#include "bigtorch/detail/weight/pending.h"
#include "bigtorch/detail/weight/write.h"

namespace bigtorch::detail {

/// Writes the weights that the plan puts on disk, and that are in no file yet, to a temporary file
/// in `folder`. From then on they are read from there.
inline void spill(const ModuleTree& tree, const Residency& plan,
                  const std::filesystem::path& folder, std::vector<PendingWeight>& weights) {
  std::vector<int> nodes = tree.owners();
  std::erase_if(nodes, [&](int i) {
    return !plan.placement[i].is_disk() || !weights[i].stored || weights[i].in_file;
  });
  if (nodes.empty()) return;
  if (folder.empty() && weights[nodes[0]].is_quantized_here) {
    fail<BudgetError>(
        "'", tree[nodes[0]].name,
        "' is placed on disk, and the option quantize needs an offload_folder for that. ",
        "Or run 'bigtorch convert --quantize' once, and load its output.");
  }
  if (folder.empty())
    fail("'", tree[nodes[0]].name,
         "' is placed on disk but is in no file, since a weight that is resident does not keep the "
         "one that it came from. Give an offload folder, or load the checkpoint again with this "
         "map");
  OutputFile file = OutputFile::anonymous(folder);
  TensorWriter writer({}, 0, plan.staging);
  std::deque<std::int64_t> offsets;
  for (const int i : nodes) {
    for (const Part& part : weights[i].stored->parts) {
      file.append(std::string(round_up(file.size(), alignment(false)) - file.size(), '\0'));
      offsets.push_back(file.size());
      writer.append(file, {{tree[i].name, part}});
    }
  }
  const auto source = std::move(file).into_source();
  for (const int i : nodes) {
    auto stored = std::make_shared<StoredWeight>(*weights[i].stored);
    for (Part& part : stored->parts) {
      const at::IntArrayRef sizes = part.source.sizes();
      part.source = {
          part.dtype,
          {.file = source, .offset = offsets.front(), .sizes = {sizes.begin(), sizes.end()}}};
      offsets.pop_front();
    }
    weights[i].stored = std::move(stored);
    weights[i].in_file = true;
  }
}

}  // namespace bigtorch::detail
