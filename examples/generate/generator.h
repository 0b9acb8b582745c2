#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "draft.h"
#include "greedy.h"
#include "proposals.h"
#include "sampling.h"

namespace generate {

struct GeneratorOptions {
  GreedyRules rules{};
  Sampling sampling{};
  /// Prompt number i is sampled with `seed + i`. See Note [One text for each seed].
  std::uint64_t seed = 0;
  std::int64_t max_new_tokens = 32;
  /// Whether a text ends with the first of `rules.stops`.
  bool ends_at_stop = true;
  /// The most prompts that run together, and so share each read of the weights. 0 means all.
  std::size_t batch_size = 0;
  std::shared_ptr<Draft> draft{};
  /// The tokens that the draft proposes for each pass. The default is chosen from measurements.
  std::optional<std::int64_t> proposals{};
  /// Gets the one decision that depends on measured time, which is the number of proposals, and
  /// returns the number to use. Processes that must make the same calls return the first one's.
  std::function<std::int64_t(std::int64_t)> agree = std::identity();
};

/// What one pass of the model made.
struct Step {
  /// The new tokens of each prompt that took part, under the prompt's number.
  Texts tokens{};
  /// The prompts whose texts ended with them.
  std::vector<std::size_t> finished{};
  /// Whether the pass read the prompts, and so made their first tokens.
  bool is_first = false;
  /// The draft's proposals over all prompts, and how many of them were right.
  std::int64_t proposed = 0;
  std::int64_t accepted = 0;
};

/// Continues prompts with a model. It serves one thread at a time.
class Generator {
 public:
  using OnStep = std::function<void(const Step&)>;

  /// Throws for options that are out of range. The model may get its weights later.
  Generator(std::shared_ptr<LanguageModel> model, GeneratorOptions options);

  /// Throws if the model cannot continue the prompt by `max_new_tokens`.
  void check(const Tokens& prompt) const;

  /// Returns the new tokens of each prompt, with the one that ended its text.
  std::vector<Tokens> generate(const std::vector<Tokens>& prompts, const OnStep& on_step = {});

 private:
  /// Runs the model once, and extends `texts` or removes those that end.
  Step step(Context& context, Texts& texts, bool is_first);
  /// The texts with the draft's guesses after them. Writes the draft's times to `pass`.
  Texts guess(const Texts& texts, ProposalPlanner::Pass& pass);
  /// The most guesses that could be of use.
  [[nodiscard]] std::int64_t room_for_guesses(const Texts& texts) const;
  /// Extends `text` with the model's own choices, for as long as they are those in `guessed`.
  void accept(std::size_t number, Tokens& text, const Tokens& guessed, const torch::Tensor& logits,
              Step& step) const;
  [[nodiscard]] std::int64_t choose(std::size_t number, const Tokens& text,
                                    const torch::Tensor& logits) const;
  [[nodiscard]] std::int64_t made(std::size_t number, const Tokens& text) const;

  std::shared_ptr<LanguageModel> model_;
  GeneratorOptions options_;
  ProposalPlanner planner_;
  std::size_t timed_batch_size_ = 0;
  std::int64_t passes_without_draft_ = 0;
  std::vector<std::int64_t> prompt_sizes_;
};

}  // namespace generate
