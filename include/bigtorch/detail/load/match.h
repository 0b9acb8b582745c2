#pragma once

// Pairs a model's tensors with a checkpoint's. Every error that headers can show is found here,
// before the model is touched.

#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "bigtorch/checkpoint/rules.h"
#include "bigtorch/detail/core/origin.h"
#include "bigtorch/detail/core/system.h"
#include "bigtorch/detail/load/lacking.h"
#include "bigtorch/detail/load/match_checkpoint.h"
#include "bigtorch/detail/load/prefix.h"
#include "bigtorch/module/tensors.h"

namespace bigtorch::detail {

[[nodiscard]] inline bool same_values(const LazyTensor& a, const LazyTensor& b) {
  if (a.is_same(b)) return true;
  // A tie saved at two precisions agrees at the lower one.
  const at::ScalarType dtype = (a.nbytes() <= b.nbytes() ? a : b).scalar_type();
  bool same = true;
  for_each_slab(a.sizes(), a.scalar_type(), 8 * kMiB, [&](const auto& cut) {
    const auto bytes = [&](const LazyTensor& t) {
      return cut(t).read().to(dtype).view(-1).view(at::kByte);
    };
    same = same && bytes(a).equal(bytes(b));
  });
  return same;
}

class Matcher {
 public:
  Matcher(const ModuleTree& tree, CheckpointTensors offer,
          const std::vector<std::string>& allow_missing)
      : tree_(tree), offer_(std::move(offer)), allow_missing_(allow_missing) {
    match_.sources.resize(tree.size());
  }

  [[nodiscard]] Match match(bool strict) && {
    const PrefixSearch prefix = find_prefix_change(tree_, wanted(), offer_.tensors, offer_.origin);
    match_.report.prefix_change = prefix.change.describe();
    for (const int owner : tree_.owners()) {
      for (const int i : tree_.group(owner)) pair(i, prefix.change.key_for(tree_[i].name));
      if (!match_.sources[owner]) sort_absent(owner);
    }
    if (!lacking_.empty()) fail_for_lacking(tree_, lacking_, offer_, prefix.nearest);
    if (!misfits_.empty())
      fail<CheckpointError>(offer_.origin, " does not fit the model: ", join(misfits_));
    for (const auto& [key, tensor] : offer_.tensors) {
      if (!used_.contains(&tensor)) note_unused(key);
    }
    if (strict && !match_.report.unused_keys.empty()) {
      fail<CheckpointError>(offer_.origin,
                            " has tensors that the model lacks: ", join(match_.report.unused_keys));
    }
    for (const auto& [i, source] : second_names_) {
      if (same_values(*match_.sources[tree_[i].owner], *source)) continue;
      fail<CheckpointError>("'", tree_[tree_[i].owner].name, "' and '", tree_[i].name,
                            "' are tied in the model, but hold different values in ",
                            offer_.origin);
    }
    return std::move(match_);
  }

 private:
  [[nodiscard]] bool may_be_missing(int owner) const {
    const auto group = tree_.group(owner);
    return std::any_of(group.begin(), group.end(),
                       [&](int i) { return matches_any(allow_missing_, tree_[i].name); });
  }

  /// The parameters that decide the prefix. If all may be missing, all of them.
  [[nodiscard]] std::vector<int> wanted() const {
    std::vector<int> parameters = tree_.owners();
    std::erase_if(parameters, [&](int i) { return !tree_[i].is_parameter(); });
    std::vector<int> required = parameters;
    std::erase_if(required, [&](int i) { return may_be_missing(i); });
    return required.empty() ? parameters : required;
  }

  void pair(int index, const std::string& key) {
    const LazyTensor* source = offer_.tensors.find(key);
    if (source == nullptr) return;
    used_.insert(source);
    const auto& node = tree_[index];
    const at::ScalarType stored = source->scalar_type();
    const bool other_kind =
        c10::isFloatingType(stored) != c10::isFloatingType(node.dtype) && node.is_parameter();
    const bool packed = stored == at::kFloat4_e2m1fn_x2 || node.dtype == at::kFloat4_e2m1fn_x2;
    if (source->sizes() != at::IntArrayRef(node.sizes)) {
      misfits_.push_back(text("'", node.name, "' has shape ", source->sizes(), " in the file and ",
                              at::IntArrayRef(node.sizes), " in the model"));
    } else if (other_kind || (packed && stored != node.dtype) ||
               (c10::isComplexType(stored) && !c10::isComplexType(node.dtype))) {
      misfits_.push_back(text("'", node.name, "' is ", dtype_name(stored), " in the file and ",
                              dtype_name(node.dtype), " in the model"));
    }
    if (!match_.sources[node.owner]) {
      match_.sources[node.owner] = *source;
    } else {
      second_names_.emplace_back(index, source);
    }
  }

  void sort_absent(int owner) {
    const auto& node = tree_[owner];
    const bool is_counter = last_component(node.name) == "num_batches_tracked";
    if (node.is_buffer() && (is_counter || is_computed_buffer(node.tensor))) {
      match_.report.kept_buffers.push_back(node.name);
    } else if (may_be_missing(owner)) {
      match_.report.missing_keys.push_back(node.name);
    } else {
      lacking_.push_back(owner);
    }
  }

  /// An fp8 weight means nothing without its scale.
  void note_unused(const std::string& key) {
    match_.report.unused_keys.push_back(key);
    const auto scale = key.rfind("_scale");
    const LazyTensor* weight =
        scale == std::string::npos ? nullptr : offer_.tensors.find(key.substr(0, scale));
    if (weight != nullptr && used_.contains(weight) &&
        dtype_byte_size(weight->scalar_type()) == 1) {
      fail<CheckpointError>(offer_.origin,
                            " is quantised, and the model has no place for the scale '", key, "'");
    }
  }

  const ModuleTree& tree_;
  CheckpointTensors offer_;
  const std::vector<std::string>& allow_missing_;
  Match match_;
  std::unordered_set<const LazyTensor*> used_;
  std::vector<std::pair<int, const LazyTensor*>> second_names_;
  std::vector<int> lacking_;
  std::vector<std::string> misfits_;
};

}  // namespace bigtorch::detail
