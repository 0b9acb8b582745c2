#pragma once

#include <algorithm>
#include <map>
#include <optional>

#include "bpe.h"
#include "language_model.h"

namespace generate {

/// The texts of a batch, each under a number that stays the same as it grows.
using Texts = std::map<std::size_t, Tokens>;

/// A model and its cache. It works out what of each text the cache already holds, so its caller may
/// extend texts, take tokens back and drop texts as it likes.
class Context {
 public:
  explicit Context(LanguageModel& model) : model_(&model) {}

  /// Goes on with another copy of the same model, and keeps the cache.
  void replace_model(LanguageModel& model) { model_ = &model; }

  /// One pass of the model. Returns the logits after each of the `last` last tokens of each text,
  /// as fp32 [texts, last, vocabulary] on the CPU. Copying them there is the only wait for a GPU.
  torch::Tensor logits(const Texts& texts, std::int64_t last) {
    std::int64_t longest = 0;
    for (const auto& [number, text] : texts) longest = std::max(longest, std::ssize(text));
    const std::int64_t count = tokens_to_run(texts, last).value_or(longest);
    std::vector<std::int64_t> rows;
    std::vector<std::int64_t> padding;
    Tokens input;
    for (const auto& [number, text] : texts) {
      rows.push_back(count == longest ? 0 : std::distance(cached_.begin(), cached_.find(number)));
      padding.push_back(longest - std::ssize(text));
      // Token 0 stands in for padding, and for a token that a draft's vocabulary lacks.
      for (std::int64_t i = std::ssize(text) - count; i < std::ssize(text); ++i)
        input.push_back(i < 0 || text[i] >= model_->vocab_size ? 0 : text[i]);
    }
    // If the pass throws, the next one starts afresh.
    cached_.clear();
    cache_.rearrange(rows, padding, longest - count);
    const torch::Tensor result =
        model_->forward(torch::tensor(input).view({-1, count}), cache_, last);
    cached_ = texts;
    return result.cpu().to(torch::kFloat);
  }

 private:
  /// How many of each text's last tokens the model must see, or nothing if it must see them all.
  [[nodiscard]] std::optional<std::int64_t> tokens_to_run(const Texts& texts,
                                                          std::int64_t count) const {
    for (const auto& [number, text] : texts) {
      if (!cached_.contains(number)) return std::nullopt;
      count = std::max(count, text.end() - std::ranges::mismatch(text, cached_.at(number)).in1);
    }
    // A sliding window may have dropped what a longer cut would need.
    for (const auto& [number, text] : texts) {
      const std::int64_t cut = std::ssize(cached_.at(number)) - (std::ssize(text) - count);
      if (cut > Cache::kMostCut) return std::nullopt;
    }
    return count;
  }

  LanguageModel* model_;
  Cache cache_;
  Texts cached_;
};

}  // namespace generate
