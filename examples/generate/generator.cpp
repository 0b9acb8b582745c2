#include "generator.h"

#include "measure.h"

namespace generate {
namespace {

constexpr std::int64_t kPassesBeforeRest = 2;

template <class... Parts>
void expect(bool holds, const Parts&... message) {
  if (!holds) throw std::runtime_error(c10::str(message...));
}

}  // namespace

Generator::Generator(std::shared_ptr<LanguageModel> model, GeneratorOptions options)
    : model_(std::move(model)), options_(std::move(options)) {
  const auto& [temperature, top_k, top_p] = options_.sampling;
  expect(temperature >= 0 && std::isfinite(temperature), "the temperature must be 0 or more");
  expect(top_k >= 0, "top-k must be 0 or more");
  expect(top_p > 0 && top_p <= 1, "top-p must be above 0 and at most 1");
  expect(options_.max_new_tokens > 0, "there must be at least one new token");
  const std::int64_t proposals = options_.proposals.value_or(0);
  expect(proposals >= 0 && proposals <= kMostProposals, "a draft proposes from 0 to ",
         kMostProposals, " tokens");
}

void Generator::check(const Tokens& prompt) const {
  expect(!prompt.empty(), "the prompt is empty");
  for (const std::int64_t token : prompt) {
    expect(token >= 0 && token < model_->vocab_size, "token id ", token,
           " is outside the vocabulary of ", model_->vocab_size);
  }
  expect(std::ssize(prompt) + options_.max_new_tokens - 1 <= model_->max_positions, "the prompt's ",
         prompt.size(), " tokens and ", options_.max_new_tokens, " new ones pass the model's ",
         model_->max_positions, " positions");
}

std::vector<Tokens> Generator::generate(const std::vector<Tokens>& prompts, const OnStep& on_step) {
  prompt_sizes_.clear();
  for (const Tokens& prompt : prompts) {
    check(prompt);
    prompt_sizes_.push_back(std::ssize(prompt));
  }
  const c10::InferenceMode inference;
  std::vector<Tokens> results(prompts.size());
  for (std::size_t next = 0; next < prompts.size();) {
    Texts texts;
    do {
      texts[next] = prompts[next];
    } while (++next < prompts.size() && texts.size() != options_.batch_size);
    if (options_.draft && passes_without_draft_ < kPassesBeforeRest) options_.draft->prepare(texts);
    Context context(*model_);
    for (bool is_first = true; !texts.empty(); is_first = false) {
      const Step made = step(context, texts, is_first);
      for (const auto& [number, tokens] : made.tokens)
        results[number].insert(results[number].end(), tokens.begin(), tokens.end());
      if (on_step) on_step(made);
    }
  }
  return results;
}

Step Generator::step(Context& context, Texts& texts, bool is_first) {
  if (std::exchange(timed_batch_size_, texts.size()) != texts.size()) planner_.forget_times();
  ProposalPlanner::Pass pass;
  Texts guessed = options_.draft && !is_first ? guess(texts, pass) : texts;
  for (const auto& [number, text] : texts)
    pass.proposals = std::max(pass.proposals, std::ssize(guessed[number]) - std::ssize(text));
  // Every text needs as many guesses as the others. The logits after the fillers are not used.
  Texts input = guessed;
  for (auto& [number, text] : input) text.resize(texts[number].size() + pass.proposals);
  torch::Tensor logits;
  pass.model_seconds = seconds_of([&] { logits = context.logits(input, pass.proposals + 1); });

  Step step{.is_first = is_first};
  std::int64_t row = 0;
  for (auto& [number, text] : texts) {
    accept(number, text, guessed[number], logits[row++], step);
    const auto wrong = std::ranges::mismatch(text, guessed[number]);
    pass.rejected += wrong.in1 != text.end() && wrong.in2 != guessed[number].end() ? 1 : 0;
  }
  for (const std::size_t number : step.finished) texts.erase(number);
  pass.accepted = step.accepted;
  if (!is_first) planner_.record(pass);
  return step;
}

Texts Generator::guess(const Texts& texts, ProposalPlanner::Pass& pass) {
  Draft& draft = *options_.draft;
  const std::int64_t wanted =
      options_.proposals ? *options_.proposals : options_.agree(planner_.best_count());
  if (wanted == 0 && ++passes_without_draft_ == kPassesBeforeRest) draft.rest();
  const std::int64_t count = std::min(wanted, room_for_guesses(texts));
  Texts guessed = texts;
  if (count == 0) return guessed;
  if (passes_without_draft_ >= kPassesBeforeRest)
    pass.wake_seconds = seconds_of([&] { draft.prepare(texts); });
  passes_without_draft_ = 0;
  pass.draft_seconds =
      seconds_of([&] { draft.extend(guessed, count, std::bind_front(&Generator::choose, this)); });
  return guessed;
}

std::int64_t Generator::room_for_guesses(const Texts& texts) const {
  std::int64_t count = kMostProposals;
  std::int64_t most_wanted = 0;
  for (const auto& [number, text] : texts) {
    count = std::min(count, model_->max_positions - std::ssize(text));
    most_wanted = std::max(most_wanted, options_.max_new_tokens - made(number, text));
  }
  // A pass makes one token more than it accepts.
  return std::min(count, most_wanted - 1);
}

void Generator::accept(std::size_t number, Tokens& text, const Tokens& guessed,
                       const torch::Tensor& logits, Step& step) const {
  step.proposed += std::ssize(guessed) - std::ssize(text);
  for (std::int64_t i = 0;; ++i) {
    const std::int64_t token = choose(number, text, logits[i]);
    const bool was_guessed = text.size() < guessed.size() && guessed[text.size()] == token;
    text.push_back(token);
    step.tokens[number].push_back(token);
    step.accepted += was_guessed ? 1 : 0;
    const bool stops = options_.ends_at_stop && std::ranges::count(options_.rules.stops, token) > 0;
    if (stops || made(number, text) == options_.max_new_tokens)
      return step.finished.push_back(number);
    if (!was_guessed) return;
  }
}

std::int64_t Generator::choose(std::size_t number, const Tokens& text,
                               const torch::Tensor& logits) const {
  // Models that share a tokenizer may still round the size of their vocabularies differently.
  const std::int64_t lacking = model_->vocab_size - logits.numel();
  const torch::Tensor all =
      lacking == 0
          ? logits
          : torch::constant_pad_nd(logits, {0, lacking}, -std::numeric_limits<float>::infinity());
  const std::int64_t index = made(number, text);
  return options_.sampling.choose(options_.rules.apply(all, text, index), options_.seed + number,
                                  index);
}

std::int64_t Generator::made(std::size_t number, const Tokens& text) const {
  return std::ssize(text) - prompt_sizes_[number];
}

}  // namespace generate
