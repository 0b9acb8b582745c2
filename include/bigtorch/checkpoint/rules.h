#pragma once

// Rules that turn a checkpoint's names and layouts into a model's.
//
// In a pattern, `*` matches any text, and what it matched fills the `*`s of the other patterns in
// order.

#include <string>
#include <vector>

#include "bigtorch/checkpoint/lazy_tensor.h"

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

namespace detail {

using Captures = std::vector<std::string_view>;

/// Each `*` but the last takes as little as it can, so that time is linear in the name.
[[nodiscard]] inline std::optional<Captures> match_pattern(std::string_view pattern,
                                                           std::string_view name) {
  auto star = pattern.find('*');
  if (star == std::string_view::npos)
    return pattern == name ? std::optional(Captures{}) : std::nullopt;
  if (!name.starts_with(pattern.substr(0, star))) return std::nullopt;
  name.remove_prefix(star);
  Captures captures;
  while (star != std::string_view::npos) {
    pattern.remove_prefix(star + 1);
    star = pattern.find('*');
    const std::string_view literal = pattern.substr(0, star);
    const bool last = star == std::string_view::npos;
    const auto at = last ? name.rfind(literal) : name.find(literal);
    if (at == std::string_view::npos || (last && !name.ends_with(literal))) return std::nullopt;
    captures.push_back(name.substr(0, at));
    name.remove_prefix(at + literal.size());
  }
  return captures;
}

[[nodiscard]] inline bool matches_any(const std::vector<std::string>& patterns,
                                      std::string_view name) {
  return std::any_of(patterns.begin(), patterns.end(), [&](const std::string& pattern) {
    return match_pattern(pattern, name).has_value();
  });
}

[[nodiscard]] inline std::string fill_pattern(const std::string& pattern,
                                              const Captures& captures) {
  std::string name;
  auto capture = captures.begin();
  for (const char letter : pattern) {
    if (letter != '*') {
      name += letter;
    } else if (capture != captures.end()) {
      name += *capture++;
    } else {
      fail("the pattern '", pattern, "' has more '*' than the one it is matched with");
    }
  }
  return name;
}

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

/// What to do about a rule that has some of its inputs.
enum class Incomplete : std::uint8_t { kThrow, kWait };

[[nodiscard]] inline LazyTensors apply_rule(const KeyRule& rule, const LazyTensors& tensors,
                                            Incomplete incomplete) {
  LazyTensors result;
  const auto add = [&](const std::string& name, const LazyTensor& tensor) {
    if (!result.set(name, tensor)) fail("two tensors would be named '", name, "'");
  };
  for (const auto& [name, tensor] : tensors) {
    std::optional<Captures> captures;
    auto pattern = rule.from.begin();
    while (pattern != rule.from.end() && !(captures = match_pattern(*pattern, name))) ++pattern;
    if (!captures) {
      add(name, tensor);
      continue;
    }
    // The first input stands for the group.
    if (pattern != rule.from.begin() && tensors.contains(fill_pattern(rule.from[0], *captures)))
      continue;
    try {
      std::vector<LazyTensor> inputs;
      for (const auto& from : rule.from) {
        const std::string input = fill_pattern(from, *captures);
        if (const LazyTensor* found = tensors.find(input)) {
          inputs.push_back(*found);
        } else if (incomplete == Incomplete::kThrow) {
          fail("'", input, "' is missing");
        }
      }
      if (inputs.size() < rule.from.size()) continue;
      const auto outputs = transform(rule, std::move(inputs));
      for (std::size_t i = 0; i < outputs.size(); ++i)
        add(fill_pattern(rule.to.at(i), *captures), outputs[i]);
    } catch (const Error& error) {
      fail<CheckpointError>("the rule for '", name, "' fails: ", error.what());
    }
  }
  return result;
}

/// Adds to `idle_patterns` the first pattern of each rule that finds no key, unless it only
/// ignores.
[[nodiscard]] inline LazyTensors apply_all(const KeyRules& rules, LazyTensors tensors,
                                           std::vector<std::string>& idle_patterns) {
  for (const auto& rule : rules) {
    const bool idle = std::none_of(tensors.begin(), tensors.end(), [&](const auto& item) {
      return matches_any(rule.from, item.first);
    });
    if (!idle) tensors = apply_rule(rule, tensors, Incomplete::kThrow);
    if (idle && !rule.from.empty() && !rule.to.empty()) idle_patterns.push_back(rule.from[0]);
  }
  return tensors;
}

}  // namespace detail

/// Reads no data. Throws CheckpointError if a rule finds only some of its inputs, if their shapes
/// do not fit, or if two tensors end with one name.
[[nodiscard]] inline LazyTensors apply_rules(const KeyRules& rules, LazyTensors tensors) {
  std::vector<std::string> idle_patterns;
  return detail::apply_all(rules, std::move(tensors), idle_patterns);
}

}  // namespace bigtorch
