// The keys are those that torch/nn/utils registers in weight_norm.py, spectral_norm.py, prune.py,
// parametrize.py and parametrizations.py.

#include <ATen/ops/zeros.h>

#include <array>
#include <mutex>

#include "bigtorch/detail/core/names.h"
#include "bigtorch/detail/core/patterns.h"
#include "bigtorch/detail/io/unreadable.h"
#include "bigtorch/detail/weight/composite_of.h"
#include "formats/composite/composite.h"
#include "formats/computed.h"

namespace bigtorch::detail {
namespace {

constexpr const char* kWeightNorm = "weight_norm";
constexpr const char* kParametrizedWeightNorm = "weight_norm, or another parametrization";
constexpr const char* kPruning = "pruning";

struct Reparametrisation {
  const char* scheme;
  /// The main tensor first. The first `*` is the module, and the second is the weight's own name.
  std::vector<std::string> patterns;
};

/// weight_norm's weight is direction × length / ‖direction‖. The norm is taken over the dimensions
/// in which `length` has the size 1.
class NormalisedWeight {
 public:
  NormalisedWeight(LazyTensor direction, LazyTensor length)
      : direction_(std::move(direction)), length_(std::move(length)) {
    while (length_.dim() < direction_.dim()) length_ = length_.unsqueeze(0);
  }

  /// Whether `length` has one value in all, or one for each index of one dimension.
  [[nodiscard]] static bool fits(const LazyTensor& direction, const LazyTensor& length) {
    if (length.dim() == 0 || length.dim() != direction.dim())
      return length.dim() == 0 && direction.dim() > 0;
    const std::int64_t count = c10::multiply_integers(length.sizes());
    for (std::int64_t dim = 0; dim < length.dim(); ++dim) {
      if (length.sizes()[dim] == count && direction.sizes()[dim] == count) return true;
    }
    return count == 1;
  }

  [[nodiscard]] at::Tensor rows(RowRange rows) {
    return read_rows_here(direction_, rows)
        .mul(rows_of(factors(), rows))
        .to(direction_.scalar_type());
  }

 private:
  static at::Tensor rows_of(const at::Tensor& factors, RowRange rows) {
    return factors.size(0) == 1 ? factors : factors.narrow(0, rows.begin, rows.size());
  }

  /// length / ‖direction‖. A norm may need every row, so the first read passes over them all.
  at::Tensor factors() {
    const std::lock_guard lock(mutex_);
    if (factors_.defined()) return factors_;
    const at::Tensor squares = at::zeros(length_.sizes(), at::kDouble);
    const std::int64_t count = direction_.sizes()[0];
    const std::int64_t step =
        kComputedAtOnce / c10::multiply_integers(direction_.sizes().slice(1)) + 1;
    for (std::int64_t row = 0; row < count; row += step) {
      const RowRange rows{row, std::min(row + step, count)};
      const at::Tensor sums = rows_of(squares, rows);
      sums.add_(
          read_rows_here(direction_, rows).to(at::kDouble).square().sum_to_size(sums.sizes()));
    }
    const at::ScalarType precise =
        direction_.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
    factors_ = read_here(length_).to(precise).div(squares.sqrt().to(precise));
    return factors_;
  }

  LazyTensor direction_;
  LazyTensor length_;
  std::mutex mutex_;
  at::Tensor factors_;
};

/// Whether a list of parametrizations has more in it than the two tensors of weight_norm.
bool has_other_parameters(const CompositeWeight& weight, const std::set<std::string_view>& keys) {
  const std::string list = text(parent_name(weight.keys[0]), ".");
  std::size_t count = 0;
  for (auto key = keys.lower_bound(list); key != keys.end() && key->starts_with(list); ++key) {
    if (++count > 2) return true;
  }
  return false;
}

bool is_weight_norm(const CompositeWeight& weight, const std::set<std::string_view>& keys) {
  return weight.scheme == kWeightNorm ||
         (weight.scheme == kParametrizedWeightNorm && !has_other_parameters(weight, keys));
}

/// The keys of weight_norm's direction and length, in the spelling that `weight` does not have.
std::array<std::string, 2> other_spelling(const CompositeWeight& weight) {
  if (weight.scheme != kWeightNorm) return {weight.name + "_v", weight.name + "_g"};
  const std::string list =
      key_beside(weight.name, text("parametrizations.", last_component(weight.name)));
  return {list + ".original1", list + ".original0"};
}

std::set<std::string_view> sorted_keys_of(const LazyTensors& tensors) {
  std::set<std::string_view> keys;
  for (const auto& [key, tensor] : tensors) keys.insert(key);
  return keys;
}

/// The weight as the module would compute it, or nothing if that is not known how to do.
std::optional<LazyTensor> computed_weight(const CompositeWeight& weight, const LazyTensors& tensors,
                                          const std::set<std::string_view>& keys) {
  const LazyTensor& main = tensors.at(weight.keys.front());
  const LazyTensor& other = tensors.at(weight.keys.back());
  const at::ScalarType dtype = main.scalar_type();
  if (!c10::isFloatingType(dtype) || dtype_byte_size(dtype) < 2 || tensors.contains(weight.name) ||
      why_unreadable(main) != nullptr || why_unreadable(other) != nullptr)
    return std::nullopt;
  if (weight.scheme == kPruning && main.sizes() == other.sizes()) {
    return computed_tensor(main, dtype, main.sizes(), [main, other](RowRange rows) {
      return read_rows_here(other, rows).to(main.scalar_type()).mul(read_rows_here(main, rows));
    });
  }
  if (!is_weight_norm(weight, keys) || !c10::isFloatingType(other.scalar_type()) ||
      !NormalisedWeight::fits(main, other))
    return std::nullopt;
  const auto normalised = std::make_shared<NormalisedWeight>(main, other);
  return computed_tensor(main, dtype, main.sizes(),
                         [normalised](RowRange rows) { return normalised->rows(rows); });
}

/// The reparametrised weight whose main tensor this is, unless it is kept. Else null.
const CompositeWeight* weight_to_compute(const LazyTensor& tensor, const KeptAsParts& kept) {
  const CompositeWeight* weight = composite_of(tensor);
  const bool is_one = weight != nullptr && weight->kind == CompositeWeight::Kind::kReparametrised;
  return is_one && !kept.contains(weight) ? weight : nullptr;
}

}  // namespace

std::vector<CompositeWeight> find_reparametrised_weights(const LazyTensors& tensors) {
  const std::string list = "*parametrizations.*.";
  const auto forms = std::to_array<Reparametrisation>({
      {kWeightNorm, {"**_v", "**_g"}},
      {"spectral_norm", {"**_orig", "**_u"}},
      {kPruning, {"**_orig", "**_mask"}},
      {kParametrizedWeightNorm, {list + "original1", list + "original0"}},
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

bool has_reparametrised(const LazyTensors& tensors, const KeptAsParts& kept) {
  return std::any_of(tensors.begin(), tensors.end(), [&](const auto& item) {
    return weight_to_compute(item.second, kept) != nullptr;
  });
}

LazyTensors compute_reparametrised(const LazyTensors& tensors, const OpenedCheckpoint& opened,
                                   const KeptAsParts& kept) {
  const std::set<std::string_view> keys = sorted_keys_of(tensors);
  TensorChanges changes;
  // The marks have the names of the whole file, of which these tensors may be one entry.
  for (const CompositeWeight& found : find_reparametrised_weights(tensors)) {
    const CompositeWeight* marked = weight_to_compute(tensors.at(found.keys[0]), kept);
    const auto values = marked != nullptr ? computed_weight(found, tensors, keys) : std::nullopt;
    if (!values) continue;
    changes[found.keys.back()].reset();
    changes[found.keys[0]].emplace(found.name,
                                   opened.decoded.try_emplace(marked, *values).first->second);
  }
  // What was computed may itself be only a part, as a pruned direction of weight_norm is.
  return mark_composite_weights(with_changes(tensors, changes));
}

LazyTensors respell_weight_norms(const LazyTensors& tensors,
                                 const std::function<bool(const CompositeWeight*)>& is_chosen) {
  const std::set<std::string_view> keys = sorted_keys_of(tensors);
  TensorChanges changes;
  for (const CompositeWeight& found : find_reparametrised_weights(tensors)) {
    if (!is_weight_norm(found, keys) || !is_chosen(composite_of(tensors.at(found.keys[0]))))
      continue;
    const std::array<std::string, 2> names = other_spelling(found);
    if (keys.contains(names[0]) || keys.contains(names[1])) continue;
    for (std::size_t i = 0; i < names.size(); ++i)
      changes[found.keys[i]].emplace(names[i], tensors.at(found.keys[i]));
  }
  return with_changes(tensors, changes);
}

}  // namespace bigtorch::detail
