#include "bigtorch/detail/load/match_checkpoint.h"

#include "bigtorch/checkpoint/checkpoint.h"
#include "bigtorch/detail/load/match.h"

namespace bigtorch::detail {

Match match_checkpoint(const ModuleTree& tree, const CheckpointLocation& location,
                       const LoadOptions& options) {
  const Checkpoint checkpoint(location.path(), {options.key, options.offload_folder});
  std::vector<std::string> idle_patterns;
  const LazyTensors tensors = apply_all(options.rules, checkpoint.tensors(), idle_patterns);
  return Matcher(tree, {tensors, checkpoint.path().string(), idle_patterns}, options.allow_missing)
      .match(options.strict);
}

}  // namespace bigtorch::detail
