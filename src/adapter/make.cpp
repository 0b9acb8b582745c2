// Makes a new adapter, and lists an adapter's tensors.

#include <ATen/ops/zeros.h>

#include <cmath>
#include <set>

#include "adapter/builder.h"

namespace bigtorch {
namespace detail {
namespace {

constexpr std::int64_t kHighestRank = 65536;

/// As in PEFT, one factor is random and the other is zero.
void add_new_factors(const ModuleTree& tree, AdapterBuilder& builder, int module,
                     const std::string& name, std::int64_t rank) {
  const int weight = builder.weight_in(module);
  if (weight < 0) {
    fail("'", tree[module].name, "' is a ", tree[module].class_name,
         " without a floating-point weight of two or more dimensions, so LoRA cannot adapt it");
  }
  const auto [sizes_of_a, sizes_of_b] =
      factor_sizes(tree[weight].sizes, builder.is_transposed(module), rank);
  const LoraFactors factors{name, builder.is_embedding(module), at::zeros(sizes_of_a, at::kFloat),
                            at::zeros(sizes_of_b, at::kFloat)};
  const double bound =
      1 / std::sqrt(std::max<double>(1, static_cast<double>(factors.a[0].numel())));
  factors.is_embedding ? factors.b.normal_() : factors.a.uniform_(-bound, bound);
  builder.add_factors(module, factors);
}

/// The modules whose names end in one of `endings`. One that has several names comes once.
std::set<int> modules_named(const ModuleTree& tree, const std::vector<std::string>& endings) {
  if (endings.empty()) fail("target_modules must name the modules to adapt, such as \"q_proj\"");
  std::set<int> modules;
  std::set<const torch::nn::Module*> seen;
  for (const std::string& ending : endings) {
    bool found = false;
    for (int i = 0; i < tree.size(); ++i) {
      if (!tree[i].is_module() || !("." + tree[i].name).ends_with("." + ending)) continue;
      found = true;
      if (tree[i].module == nullptr || seen.insert(tree[i].module).second) modules.insert(i);
    }
    if (!found) fail("target_modules has '", ending, "', and no module's name ends in that");
  }
  return modules;
}

}  // namespace
}  // namespace detail

Adapter make_adapter(ModuleRef model, const AdapterOptions& options) {
  if (options.rank < 1 || options.rank > detail::kHighestRank)
    detail::fail("an adapter's rank must be from 1 to ", detail::kHighestRank, ", not ",
                 options.rank);
  if (!std::isfinite(options.alpha) || !(options.dropout >= 0 && options.dropout <= 1))
    detail::fail("an adapter's alpha must be finite, and its dropout between 0 and 1");
  const c10::InferenceMode ordinary_tensors(false);
  const ModuleTree tree(model);
  detail::AdapterBuilder builder(tree, detail::LoraConfig::write(options), "make_adapter",
                                 "make_adapter", /*trainable=*/true);
  std::set<int> modules = detail::modules_named(tree, options.target_modules);
  for (const int module : modules) {
    const std::string& name = tree[module].name;
    detail::add_new_factors(tree, builder, module, name, options.rank);
    // PEFT adapts both projections of a MultiheadAttention.
    const int output = builder.find(detail::child_name(name, "out_proj"));
    if (output < 0 || tree[module].class_name != "MultiheadAttention") continue;
    modules.erase(output);
    detail::add_new_factors(tree, builder, output,
                            detail::text(name, detail::kPeftWrapped, ".out_proj"), options.rank);
  }
  return std::move(builder).finish();
}

StateDict Adapter::tensors() const { return state_->tensors; }

std::vector<at::Tensor> Adapter::parameters() const {
  std::vector<at::Tensor> result;
  for (const auto& [key, tensor] : state_->tensors) {
    if (tensor.requires_grad()) result.push_back(tensor);
  }
  if (result.empty()) detail::fail("this adapter is frozen: load it with {.trainable = true}");
  return result;
}

}  // namespace bigtorch
