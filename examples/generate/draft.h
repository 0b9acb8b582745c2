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

  /// Comes before the first guesses for a batch or after a rest, so that they take no longer than
  /// later ones.
  virtual void prepare(const Texts& /*texts*/) {}

  /// Says that no guesses will be wanted for a while.
  virtual void rest() {}

  /// Appends at most `count` guesses to each text.
  virtual void extend(Texts& texts, std::int64_t count, const Choose& choose) = 0;
};

/// Guesses with a smaller model or a quantised copy, which should have the same tokenizer.
class ModelDraft : public Draft {
 public:
  using Load = std::function<std::shared_ptr<LanguageModel>()>;

  /// With `reload`, it lets go of the model while it rests, so that the memory can serve another.
  explicit ModelDraft(std::shared_ptr<LanguageModel> model, Load reload = {})
      : model_(std::move(model)), reload_(std::move(reload)), context_(*model_) {}

  void prepare(const Texts& texts) override {
    if (!model_) context_.replace_model(*(model_ = reload_()));
    if (fits(texts)) context_.logits(texts, 1);
  }

  void rest() override {
    if (reload_) model_ = nullptr;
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
  Load reload_;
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
