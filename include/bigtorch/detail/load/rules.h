#pragma once

// Applies key rules. A rule costs time for the keys that it can match, and none for the others, so
// that thousands of rules stay cheap.

#include <list>
#include <map>
#include <string>
#include <unordered_set>
#include <vector>

#include "bigtorch/checkpoint/rules.h"
#include "bigtorch/detail/core/patterns.h"

namespace bigtorch::detail {

[[nodiscard]] inline std::vector<LazyTensor> split_parts(const KeyRule& rule,
                                                         const LazyTensor& whole) {
  const std::int64_t length = whole.transpose(0, rule.dim).sizes()[0];
  std::vector<std::int64_t> sizes = rule.sizes;
  if (sizes.empty() && !rule.to.empty()) sizes.assign(rule.to.size(), length / std::ssize(rule.to));
  if (sizes.size() != rule.to.size() || c10::sum_integers(sizes) != length) {
    fail("cannot split a length of ", length, " into ", rule.to.size(), " parts of ",
         at::IntArrayRef(sizes));
  }
  std::vector<LazyTensor> parts;
  std::int64_t start = 0;
  for (const std::int64_t size : sizes) {
    parts.push_back(whole.narrow(rule.dim, start, size));
    start += size;
  }
  return parts;
}

/// One tensor for each of the rule's targets.
[[nodiscard]] inline std::vector<LazyTensor> transform(const KeyRule& rule,
                                                       std::vector<LazyTensor> inputs) {
  switch (rule.kind) {
    case KeyRule::Kind::kRename:
      return inputs;
    case KeyRule::Kind::kTranspose:
      return {inputs[0].transpose(-1, -2)};
    case KeyRule::Kind::kStack:
      for (auto& input : inputs) input = input.unsqueeze(rule.dim);
      [[fallthrough]];
    case KeyRule::Kind::kConcatenate:
      return {LazyTensor::cat(inputs, rule.dim)};
    case KeyRule::Kind::kSplit:
      return split_parts(rule, inputs[0]);
    case KeyRule::Kind::kIgnore:
      break;
  }
  return {};
}

/// What to do about a rule that has only some of its inputs.
enum class Incomplete : std::uint8_t {
  kThrow,
  /// Makes nothing from them, since the other inputs may come later.
  kWait,
};

/// Tensors in their order, indexed by how their names begin and end.
class KeyRewriter {
 public:
  explicit KeyRewriter(const LazyTensors& tensors) : items_(tensors.begin(), tensors.end()) {
    for (auto item = items_.begin(); item != items_.end(); ++item) index(item);
  }
  KeyRewriter(const KeyRewriter&) = delete;
  KeyRewriter& operator=(const KeyRewriter&) = delete;

  /// Replaces each group of inputs by the rule's outputs. Returns whether any key matched.
  bool apply(const KeyRule& rule, Incomplete incomplete) {
    Changes changes;
    for (const auto& pattern : rule.from) {
      for (const Item item : candidates(pattern)) {
        const auto captures = match_pattern(pattern, item->first);
        // A group is made once, when its first input is met.
        const bool done = &pattern != rule.from.data() && changes.inputs.contains(item->first);
        if (captures && !done) make_group(rule, item, *captures, incomplete, changes);
      }
    }
    for (const auto& name : changes.inputs) erase(by_name_.at(name));
    for (const Item item : changes.outputs) index(item);
    return !changes.inputs.empty();
  }

  [[nodiscard]] LazyTensors result() const {
    LazyTensors tensors;
    for (const auto& [name, tensor] : items_) tensors.set(name, tensor);
    return tensors;
  }

 private:
  using Item = std::list<LazyTensors::value_type>::iterator;
  using Index = std::map<std::string, Item>;

  /// A rule sees none of its own outputs, so they are indexed only when it is done.
  struct Changes {
    std::unordered_set<std::string> inputs;
    std::vector<Item> outputs;
  };

  static std::string reversed(std::string_view text) { return {text.rbegin(), text.rend()}; }

  void index(Item item) {
    if (!by_name_.emplace(item->first, item).second)
      fail<CheckpointError>("after the rules, two tensors would be named '", item->first, "'");
    by_reversed_name_.emplace(reversed(item->first), item);
  }

  void erase(Item item) {
    by_name_.erase(item->first);
    by_reversed_name_.erase(reversed(item->first));
    items_.erase(item);
  }

  /// The keys that begin as the pattern does, or those that end as it does, whichever are fewer.
  [[nodiscard]] std::vector<Item> candidates(const std::string& pattern) const {
    const std::string start = pattern.substr(0, pattern.find('*'));
    const std::string end = reversed(pattern.substr(pattern.rfind('*') + 1));
    std::vector<Item> starting;
    std::vector<Item> ending;
    auto forward = by_name_.lower_bound(start);
    for (auto backward = by_reversed_name_.lower_bound(end);; ++forward, ++backward) {
      if (forward == by_name_.end() || !forward->first.starts_with(start)) return starting;
      if (backward == by_reversed_name_.end() || !backward->first.starts_with(end)) return ending;
      starting.push_back(forward->second);
      ending.push_back(backward->second);
    }
  }

  /// Puts the outputs of the group that `item` belongs to at its place in the order.
  void make_group(const KeyRule& rule, Item item, const Captures& captures, Incomplete incomplete,
                  Changes& changes) {
    try {
      changes.inputs.insert(item->first);
      std::vector<LazyTensor> inputs;
      for (const auto& from : rule.from) {
        const std::string name = fill_pattern(from, captures);
        const auto input = by_name_.find(name);
        if (input == by_name_.end() && incomplete == Incomplete::kWait) return;
        if (input == by_name_.end()) fail("'", name, "' is missing");
        inputs.push_back(input->second->second);
        changes.inputs.insert(name);
      }
      const auto outputs = transform(rule, std::move(inputs));
      for (std::size_t i = 0; i < outputs.size(); ++i) {
        changes.outputs.push_back(
            items_.emplace(item, fill_pattern(rule.to.at(i), captures), outputs[i]));
      }
    } catch (const Error& error) {
      fail<CheckpointError>("the rule for '", item->first, "' fails: ", error.what());
    }
  }

  std::list<LazyTensors::value_type> items_;
  Index by_name_;
  Index by_reversed_name_;
};

struct RuleResults {
  LazyTensors tensors{};
  /// The rules that matched no key.
  std::vector<const KeyRule*> idle_rules{};
};

[[nodiscard]] inline RuleResults run_rules(const KeyRules& rules, LazyTensors tensors,
                                           Incomplete incomplete = Incomplete::kThrow) {
  if (rules.empty()) return {std::move(tensors)};
  KeyRewriter rewriter(tensors);
  std::vector<const KeyRule*> idle_rules;
  for (const auto& rule : rules) {
    if (!rewriter.apply(rule, incomplete)) idle_rules.push_back(&rule);
  }
  return {rewriter.result(), std::move(idle_rules)};
}

}  // namespace bigtorch::detail
