#pragma once

// A draft guesses the next tokens cheaply. The model then checks several guesses in one pass, which
// reads its weights once. A wrong guess costs time and never changes the text.

#include <algorithm>
#include <functional>

#include "context.h"

namespace generate {

class Draft {
 public:
  /// The token that the generator would choose after a text, given these logits.
  using Choose = std::function<std::int64_t(std::size_t number, const Tokens& text,
                                            const torch::Tensor& logits)>;

  virtual ~Draft() = default;

  /// Sees the prompts of a new batch, so that the first guesses take no longer than later ones.
  virtual void start(const Texts& /*prompts*/) {}

  /// Appends at most `count` guesses to each text.
  virtual void extend(Texts& texts, std::int64_t count, const Choose& choose) = 0;
};

/// Guesses with a smaller model or a quantised copy, which should have the same tokenizer.
class ModelDraft : public Draft {
 public:
  explicit ModelDraft(std::shared_ptr<LanguageModel> model)
      : model_(std::move(model)), context_(*model_) {}

  void start(const Texts& prompts) override {
    if (fits(prompts)) context_.logits(prompts, 1);
  }

  void extend(Texts& texts, std::int64_t count, const Choose& choose) override {
    for (; count > 0 && fits(texts); --count) {
      const torch::Tensor logits = context_.logits(texts, 1);
      std::int64_t row = 0;
      for (auto& [number, text] : texts) text.push_back(choose(number, text, logits[row++][0]));
    }
  }

 private:
  [[nodiscard]] bool fits(const Texts& texts) const {
    return std::ranges::all_of(
        texts, [&](const auto& item) { return std::ssize(item.second) <= model_->max_positions; });
  }

  std::shared_ptr<LanguageModel> model_;
  Context context_;
};

/// Guesses that a text goes on as it did when its last few tokens came before.
class LookupDraft : public Draft {
 public:
  void extend(Texts& texts, std::int64_t count, const Choose& /*choose*/) override {
    for (auto& [number, text] : texts) {
      const std::int64_t from = after_best_match(text);
      for (std::int64_t i = 0; from > 0 && i < count; ++i) text.push_back(text[from + i]);
    }
  }

 private:
  static constexpr std::int64_t kLongestMatch = 8;

  /// Where the latest of the longest earlier matches of the text's end stops, or 0 for none.
  [[nodiscard]] static std::int64_t after_best_match(const Tokens& text) {
    std::int64_t best = 0;
    std::int64_t longest = 0;
    for (std::int64_t end = std::ssize(text) - 1; end > 0 && longest < kLongestMatch; --end) {
      std::int64_t length = 0;
      while (length < std::min(end, kLongestMatch) &&
             text[end - 1 - length] == text.rbegin()[length])
        ++length;
      if (length > longest) std::tie(best, longest) = std::pair(end, length);
    }
    return best;
  }
};

}  // namespace generate
