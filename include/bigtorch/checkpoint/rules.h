#pragma once

#include <string>
#include <vector>

#include "bigtorch/checkpoint/lazy_tensor.h"
#include "bigtorch/detail/core/api.h"

namespace bigtorch {

/// One change to a checkpoint's names or layouts. Make one with a function of bigtorch::rules.
struct KeyRule {
  /// What a rule does. Each has the function of its name in bigtorch::rules.
  enum class Kind : std::uint8_t { kRename, kTranspose, kConcatenate, kStack, kSplit, kIgnore };

  /// What this rule does.
  Kind kind = Kind::kRename;
  /// Patterns for the names of the tensors that the rule takes.
  std::vector<std::string> from{};
  /// Patterns for the names of the tensors that the rule makes.
  std::vector<std::string> to{};
  /// The dimension along which it joins, stacks or splits.
  std::int64_t dim = 0;
  /// For a split, the length of each part.
  std::vector<std::int64_t> sizes{};
};

/// Rules are applied in order, each to the names that the ones before it made.
using KeyRules = std::vector<KeyRule>;

/// Rules that turn a checkpoint's names and layouts into a model's. In a pattern, `*` matches any
/// text, and what it matched fills each `*` of the other patterns in order.
namespace rules {

/// Gives each tensor that matches `from` the name `to`.
[[nodiscard]] inline KeyRule rename(std::string from, std::string to) {
  return {KeyRule::Kind::kRename, {std::move(from)}, {std::move(to)}};
}

/// Swaps the last two dimensions of each tensor that matches.
[[nodiscard]] inline KeyRule transpose(const std::string& pattern) {
  return {KeyRule::Kind::kTranspose, {pattern}, {pattern}};
}

/// Joins the tensors along `dim`, in the order given.
[[nodiscard]] inline KeyRule concatenate(std::initializer_list<std::string> from, std::string to,
                                         std::int64_t dim = 0) {
  return {KeyRule::Kind::kConcatenate, from, {std::move(to)}, dim};
}

/// Stacks the tensors along a new dimension `dim`, in the order given.
[[nodiscard]] inline KeyRule stack(std::initializer_list<std::string> from, std::string to,
                                   std::int64_t dim = 0) {
  return {KeyRule::Kind::kStack, from, {std::move(to)}, dim};
}

/// Stacks the `count` tensors in whose names `#` is 0, 1, 2 and so on, along a new first dimension.
[[nodiscard]] inline KeyRule stack_numbered(const std::string& from, std::string to,
                                            std::int64_t count) {
  const auto number = from.find('#');
  if (number == std::string::npos) detail::fail("the pattern '", from, "' has no '#'");
  KeyRule rule{KeyRule::Kind::kStack, {}, {std::move(to)}};
  for (std::int64_t i = 0; i < count; ++i) {
    rule.from.push_back(std::string(from).replace(number, 1, std::to_string(i)));
  }
  return rule;
}

/// Splits a tensor along `dim` into equal parts, unless `sizes` gives their lengths.
[[nodiscard]] inline KeyRule split(std::string from, std::initializer_list<std::string> to,
                                   std::int64_t dim = 0, std::vector<std::int64_t> sizes = {}) {
  return {KeyRule::Kind::kSplit, {std::move(from)}, to, dim, std::move(sizes)};
}

/// Drops each tensor that matches, so that it does not count as unused.
[[nodiscard]] inline KeyRule ignore(std::string pattern) {
  return {KeyRule::Kind::kIgnore, {std::move(pattern)}};
}

}  // namespace rules

/// Returns the tensors as the rules leave them, without reading any data. Throws CheckpointError if
/// a rule finds only some of its inputs, if their shapes do not fit, or if two tensors end with one
/// name.
[[nodiscard]] BIGTORCH_API LazyTensors apply_rules(const KeyRules& rules, LazyTensors tensors);

}  // namespace bigtorch
