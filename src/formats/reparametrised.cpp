// The keys are those that torch/nn/utils registers in weight_norm.py, spectral_norm.py, prune.py,
// parametrize.py and parametrizations.py.

#include <array>

#include "bigtorch/detail/core/names.h"
#include "bigtorch/detail/core/patterns.h"
#include "formats/composite.h"

namespace bigtorch::detail {
namespace {

struct Reparametrisation {
  const char* scheme;
  /// The main tensor first. The first `*` is the module, and the second is the weight's own name.
  std::vector<std::string> patterns;
};

}  // namespace

std::vector<CompositeWeight> find_reparametrised_weights(const LazyTensors& tensors) {
  const std::string list = "*parametrizations.*.";
  const auto forms = std::to_array<Reparametrisation>({
      {"weight_norm", {"**_v", "**_g"}},
      {"spectral_norm", {"**_orig", "**_u"}},
      {"pruning", {"**_orig", "**_mask"}},
      {"weight_norm, or another parametrization", {list + "original1", list + "original0"}},
      {"spectral_norm", {list + "original", list + "0._u"}},
      {"orthogonal", {list + "original", list + "0.base"}},
      {"a parametrization", {list + "original"}},
  });
  std::vector<CompositeWeight> weights;
  for (const auto& [name, tensor] : tensors) {
    for (const auto& [scheme, patterns] : forms) {
      if (name.empty() || name.back() != patterns[0].back()) continue;
      const auto captures = match_pattern(patterns[0], name);
      if (!captures) continue;
      CompositeWeight weight{CompositeWeight::Kind::kReparametrised, scheme,
                             fill_pattern("**", *captures)};
      for (const auto& pattern : patterns) weight.keys.push_back(fill_pattern(pattern, *captures));
      // Attention has tensors such as "w_v" and "w_g" too, but weight_norm's length is the smaller.
      const LazyTensor* last = tensors.find(weight.keys.back());
      if (last == nullptr || (name.ends_with("_v") && last->sizes() == tensor.sizes() &&
                              last_component(weight.name) != "weight"))
        continue;
      weights.push_back(std::move(weight));
      break;
    }
  }
  return weights;
}

}  // namespace bigtorch::detail
