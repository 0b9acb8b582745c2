#pragma once

// Rules that turn a checkpoint's names and layouts into a model's.
//
// In a pattern, `*` matches any text, and what it matched fills the `*`s of the other patterns in
// order.

#include <string>
#include <vector>

#include "bigtorch/checkpoint/lazy_tensor.h"
#include "bigtorch/detail/core/api.h"

namespace bigtorch {

struct KeyRule {
  enum class Kind : std::uint8_t { kRename, kTranspose, kConcatenate, kStack, kSplit, kIgnore };

  Kind kind = Kind::kRename;
  std::vector<std::string> from{};
  std::vector<std::string> to{};
  std::int64_t dim = 0;
  /// For a split, the length of each part.
  std::vector<std::int64_t> sizes{};
};

/// Applied in order, each to the names that the ones before it made.
using KeyRules = std::vector<KeyRule>;

namespace rules {

[[nodiscard]] inline KeyRule rename(std::string from, std::string to) {
  return {KeyRule::Kind::kRename, {std::move(from)}, {std::move(to)}};
}

/// Swaps the last two dimensions.
[[nodiscard]] inline KeyRule transpose(const std::string& pattern) {
  return {KeyRule::Kind::kTranspose, {pattern}, {pattern}};
}

[[nodiscard]] inline KeyRule concatenate(std::initializer_list<std::string> from, std::string to,
                                         std::int64_t dim = 0) {
  return {KeyRule::Kind::kConcatenate, from, {std::move(to)}, dim};
}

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

/// Into equal parts, unless `sizes` gives their lengths.
[[nodiscard]] inline KeyRule split(std::string from, std::initializer_list<std::string> to,
                                   std::int64_t dim = 0, std::vector<std::int64_t> sizes = {}) {
  return {KeyRule::Kind::kSplit, {std::move(from)}, to, dim, std::move(sizes)};
}

[[nodiscard]] inline KeyRule ignore(std::string pattern) {
  return {KeyRule::Kind::kIgnore, {std::move(pattern)}};
}

}  // namespace rules

/// Reads no data. Throws CheckpointError if a rule finds only some of its inputs, if their shapes
/// do not fit, or if two tensors end with one name.
[[nodiscard]] BIGTORCH_API LazyTensors apply_rules(const KeyRules& rules, LazyTensors tensors);

}  // namespace bigtorch
