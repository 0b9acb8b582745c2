#pragma once

// Pairs a model's tensors with a checkpoint's. Every error that headers can show is found here,
// before the model is touched.

#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "bigtorch/detail/core/origin.h"
#include "bigtorch/detail/io/same_values.h"
#include "bigtorch/detail/io/unreadable.h"
#include "bigtorch/detail/load/composite.h"
#include "bigtorch/detail/load/lacking.h"
#include "bigtorch/detail/load/match_checkpoint.h"
#include "bigtorch/detail/load/own_rules.h"
#include "bigtorch/detail/load/prefix.h"
#include "bigtorch/detail/load/rules.h"
#include "bigtorch/detail/load/wrappers.h"

namespace bigtorch::detail {

/// For each node, whether it is a tensor that its model is known never to read.
[[nodiscard]] inline std::vector<bool> find_unread(const ModuleTree& tree) {
  std::vector<bool> is_unread(tree.size());
  for (int root = 0; root < tree.size(); ++root) {
    const auto* model = dynamic_cast<const HasOwnRules*>(tree[root].module);
    for (int i = root; model != nullptr && i < tree[root].end; ++i)
      is_unread[i] = !tree[i].is_module() && model->never_reads(tree[i].tensor);
  }
  return is_unread;
}

/// Pairs the names when it is made, and throws only in finish(), so that several sets of tensors
/// can be tried against one model.
class Matcher {
 public:
  /// `origin` is what error messages call the tensors' file.
  Matcher(const ModuleTree& tree, RuleResults file, std::string origin,
          const std::vector<std::string>& allow_missing)
      : tree_(tree),
        file_(std::move(file)),
        origin_(std::move(origin)),
        allow_missing_(allow_missing),
        is_unread_(find_unread(tree)),
        prefix_(find_prefix_change(tree_, wanted(), file_.tensors)),
        sources_(tree.size()) {
    remove_wrappers_if_more_match();
    for (const int owner : tree_.owners()) {
      for (const int i : tree_.group(owner)) pair(i, prefix_.change.key_for(tree_[i].name));
      if (sources_[owner] == nullptr) note_absent(owner);
    }
    check_fit_under_nearest_prefix();
  }
  Matcher(const Matcher&) = delete;
  Matcher& operator=(const Matcher&) = delete;

  /// Whether the tensors have the names and shapes that the model needs.
  [[nodiscard]] bool fits() const { return lacking_.empty() && misfits_.empty() && !used_.empty(); }
  /// Whether they have the names under several prefixes.
  [[nodiscard]] bool is_ambiguous() const { return prefix_.rules_that_fit.size() > 1; }
  [[nodiscard]] bool adds_prefix() const { return !prefix_.change.in_model.empty(); }
  [[nodiscard]] std::size_t names_found() const { return used_.size(); }
  [[nodiscard]] const std::vector<const LazyTensor*>& used() const { return used_; }
  [[nodiscard]] std::size_t idle_rules() const { return file_.idle_rules.size(); }

  [[nodiscard]] bool has_same_sources(const Matcher& other) const {
    return std::equal(sources_.begin(), sources_.end(), other.sources_.begin(),
                      [](const LazyTensor* a, const LazyTensor* b) {
                        return a == nullptr || b == nullptr ? a == b : a->is_same(*b);
                      });
  }

  /// Throws CheckpointError unless the pairs can be loaded.
  [[nodiscard]] Match finish(bool strict) const {
    if (is_ambiguous()) {
      fail<CheckpointError>(
          "several parts of ", origin_,
          " fit the model. Choose one with a rule: ", join(prefix_.rules_that_fit));
    }
    for (const LazyTensor* tensor : used_) require_readable(*tensor);
    require_whole_composites(used_, origin_);
    const std::vector<std::string> unused = unused_keys();
    refuse_composites_for_absent(unused);
    if (!lacking_.empty())
      fail_for_lacking(tree_, {lacking_, misfits_, unused}, file_, origin_, prefix_.nearest);
    if (!misfits_.empty())
      fail<CheckpointError>(origin_, " does not fit the model: ", first_few(misfits_));
    require_some_effect(unused);
    if (strict && !unused.empty())
      fail<CheckpointError>(origin_, " has tensors that the model lacks: ", join(unused),
                            ". If the model is right without them, drop them with rules::ignore.");
    require_equal_ties();
    Match match{.report = {.unused_keys = unused,
                           .missing_keys = missing_keys_,
                           .kept_buffers = kept_buffers_,
                           .prefix_change = describe_changes()}};
    match.sources.reserve(sources_.size());
    for (const LazyTensor* source : sources_)
      match.sources.push_back(source != nullptr ? std::optional(*source) : std::nullopt);
    return match;
  }

 private:
  [[nodiscard]] bool may_be_missing(int owner) const {
    const auto group = tree_.group(owner);
    return std::all_of(group.begin(), group.end(), [&](int i) { return is_unread_[i]; }) ||
           std::any_of(group.begin(), group.end(),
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

  void remove_wrappers_if_more_match() {
    std::optional<Unwrapped> unwrapped = without_inner_wrappers(tree_, file_.tensors);
    if (!unwrapped) return;
    const auto unmatched = [&](const LazyTensors& tensors, const PrefixSearch& search) {
      const auto under = [&](const PrefixChange& change) {
        return count_unmatched(tree_, tree_.owners(), tensors, change, tree_.size());
      };
      // A change that is only suggested counts first, so that an error gives the best advice.
      return std::pair(under(search.best_change()), under(search.change));
    };
    PrefixSearch search = find_prefix_change(tree_, wanted(), unwrapped->tensors);
    if (unmatched(unwrapped->tensors, search) >= unmatched(file_.tensors, prefix_)) return;
    file_.tensors = std::move(unwrapped->tensors);
    prefix_ = std::move(search);
    removed_wrappers_ = join(unwrapped->wrappers);
  }

  [[nodiscard]] std::string describe_changes() const {
    std::string of_prefix = prefix_.change.describe();
    if (removed_wrappers_.empty()) return of_prefix;
    return text(of_prefix, of_prefix.empty() ? "" : ", and ", "removed ", removed_wrappers_,
                " from inside the keys");
  }

  void pair(int index, const std::string& key) {
    const LazyTensor* source = file_.tensors.find(key);
    if (source == nullptr) return;
    used_.push_back(source);
    const auto& node = tree_[index];
    // Early releases of torch had no tensors without dimensions, and Python still allows for that.
    if (node.sizes.empty() && source->dim() == 1 && source->sizes()[0] == 1) {
      Piece element = source->pieces()[0];
      element.sizes.clear();
      element.strides.clear();
      file_.tensors.set(key, {source->scalar_type(), std::move(element)});
    }
    if (why_unreadable(*source) == nullptr) check_fit(node, *source);
    if (sources_[node.owner] == nullptr) {
      sources_[node.owner] = source;
    } else {
      second_names_.emplace_back(index, source);
    }
  }

  void check_fit(const ModuleTree::Node& node, const LazyTensor& source) {
    const at::ScalarType stored = source.scalar_type();
    const bool other_kind =
        c10::isFloatingType(stored) != c10::isFloatingType(node.dtype) && node.is_parameter();
    const bool packed = stored == at::kFloat4_e2m1fn_x2 || node.dtype == at::kFloat4_e2m1fn_x2;
    if (source.sizes() != at::IntArrayRef(node.sizes)) {
      misfits_.push_back(text("'", node.name, "' has shape ", source.sizes(), " in the file and ",
                              at::IntArrayRef(node.sizes), " in the model"));
    } else if (other_kind || (packed && stored != node.dtype) ||
               (c10::isComplexType(stored) && !c10::isComplexType(node.dtype))) {
      misfits_.push_back(text("'", node.name, "' is ", dtype_name(stored), " in the file and ",
                              dtype_name(node.dtype), " in the model"));
    }
  }

  /// A checkpoint of another size of the model is told by its shapes, whatever its prefix.
  void check_fit_under_nearest_prefix() {
    if (!prefix_.nearest || !prefix_.nearest->change.is_safe()) return;
    for (const int i : lacking_) {
      const LazyTensor* source = file_.tensors.find(prefix_.best_change().key_for(tree_[i].name));
      if (source != nullptr && why_unreadable(*source) == nullptr && !tree_[i].sizes.empty())
        check_fit(tree_[i], *source);
    }
  }

  void note_absent(int owner) {
    const auto& node = tree_[owner];
    const bool is_counter = last_component(node.name) == "num_batches_tracked";
    if (node.is_buffer() && (is_counter || is_computed_buffer(node.tensor))) {
      kept_buffers_.push_back(node.name);
    } else if (may_be_missing(owner)) {
      missing_keys_.push_back(node.name);
    } else {
      lacking_.push_back(owner);
    }
  }

  [[nodiscard]] std::vector<std::string> unused_keys() const {
    std::vector<const LazyTensor*> used = used_;
    std::sort(used.begin(), used.end());
    std::vector<std::string> keys;
    for (const auto& [key, tensor] : file_.tensors) {
      if (!std::binary_search(used.begin(), used.end(), &tensor)) keys.push_back(key);
    }
    return keys;
  }

  /// A parameter is not missing, nor allowed to be, if its layer is in the file in another form.
  void refuse_composites_for_absent(const std::vector<std::string>& unused) const {
    const PrefixChange& change = prefix_.best_change();
    std::unordered_set<std::string> layers;
    for (const int i : tree_.owners()) {
      if (tree_[i].is_parameter() && sources_[i] == nullptr)
        layers.emplace(parent_name(change.key_for(tree_[i].name)));
    }
    for (const auto& key : unused) {
      const CompositeWeight* weight = composite_of(*file_.tensors.find(key));
      if (weight == nullptr) continue;
      const std::size_t list = ("." + key).find(".parametrizations.");
      const std::string layer(parent_name(key.substr(0, list)));
      if (layers.contains(layer))
        fail<CheckpointError>(origin_, " does not fit the model: ", explain_composite(*weight));
    }
  }

  /// A load that leaves the old weights in place must not look like a success.
  void require_some_effect(const std::vector<std::string>& unused) const {
    if (tree_.is_frozen_script() && !unused.empty()) {
      fail<CheckpointError>(
          "the model is a frozen TorchScript module, whose weights are constants in its code, "
          "so it cannot take ",
          join(unused), " from ", origin_, ". Load the module before freezing it.");
    }
    if (!used_.empty() || (unused.empty() && missing_keys_.empty())) return;
    fail<CheckpointError>(origin_, " fills none of the model's tensors",
                          tree_.owners().empty() ? ": the model has registered none" : "",
                          unused.empty() ? "" : ". Its first key is " + unused[0]);
  }

  void require_equal_ties() const {
    for (const auto& [i, source] : second_names_) {
      if (same_values(*sources_[tree_[i].owner], *source)) continue;
      fail<CheckpointError>("'", tree_[tree_[i].owner].name, "' and '", tree_[i].name,
                            "' are tied in the model, but hold different values in ", origin_);
    }
  }

  const ModuleTree& tree_;
  RuleResults file_;
  std::string origin_;
  const std::vector<std::string>& allow_missing_;
  std::vector<bool> is_unread_;
  PrefixSearch prefix_;
  std::string removed_wrappers_;
  /// For each node that owns a tie group, its tensor in the file, or null.
  std::vector<const LazyTensor*> sources_;
  /// Every tensor of the file that has a name in the model.
  std::vector<const LazyTensor*> used_;
  /// The nodes whose tie group already had a tensor, and theirs.
  std::vector<std::pair<int, const LazyTensor*>> second_names_;
  /// The nodes that the file must have and does not.
  std::vector<int> lacking_;
  std::vector<std::string> misfits_;
  std::vector<std::string> missing_keys_;
  std::vector<std::string> kept_buffers_;
};

}  // namespace bigtorch::detail
