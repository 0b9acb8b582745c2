// Batches, drafts and sampling.

#include "generate/generator.h"

#include "generate/model_files.h"
#include "generate/models.h"
#include "programs/command.h"
#include "simulator/simulator.h"

namespace bigtorch {
namespace {

using generate::Generator;
using generate::GeneratorOptions;
using generate::Tokens;

std::shared_ptr<generate::LanguageModel> fixture_model(const std::string& name,
                                                       const LoadOptions& options = {
                                                           .device_map = {{"", "cpu"}}}) {
  const generate::Config config = generate::open_model(fixture(name)).config;
  auto model = init_empty_weights([&] { return generate::make_model(config); });
  load_checkpoint_and_dispatch(model, fixture(name), options);
  return model;
}

/// Knows each text, and gets some tokens of it wrong, at other places in each.
struct FaultyDraft : generate::Draft {
  explicit FaultyDraft(std::vector<Tokens> whole) : whole(std::move(whole)) {}

  void extend(generate::Texts& texts, std::int64_t count, const Choose& /*choose*/) override {
    for (auto& [number, text] : texts) {
      for (std::int64_t i = 0; i < count && text.size() < whole[number].size(); ++i)
        text.push_back(whole[number][text.size()] ^ (text.size() % (3 + 2 * number) == 0 ? 1 : 0));
    }
  }

  std::vector<Tokens> whole;
};

/// The greedy text, from a fresh cache for every token.
Tokens continued_without_cache(generate::LanguageModel& model, Tokens text, int count) {
  const c10::InferenceMode inference;
  for (int i = 0; i < count; ++i) {
    generate::Cache cache;
    const at::Tensor logits = model.forward(torch::tensor(text).unsqueeze(0), cache, 1);
    text.push_back(logits.argmax().item<std::int64_t>());
  }
  return text;
}

/// Runs the planner against made-up costs. Returns the seconds for a token.
double seconds_per_token(double chance, double draft_seconds, double row_seconds) {
  generate::ProposalPlanner planner;
  std::mt19937 random(1);
  double seconds = 0;
  std::int64_t tokens = 0;
  while (tokens < 600) {
    generate::ProposalPlanner::Pass pass{.proposals = planner.best_count()};
    while (pass.accepted < pass.proposals && std::bernoulli_distribution(chance)(random))
      ++pass.accepted;
    const auto count = static_cast<double>(pass.proposals);
    pass.rejected = pass.accepted < pass.proposals ? 1 : 0;
    pass.draft_seconds = draft_seconds * count;
    pass.model_seconds =
        std::max(1.0, row_seconds * (count + 1)) * std::uniform_real_distribution(0.9, 1.1)(random);
    planner.record(pass);
    seconds += pass.draft_seconds + pass.model_seconds;
    tokens += pass.accepted + 1;
  }
  return seconds / static_cast<double>(tokens);
}

}  // namespace

TEST(Generator, BatchesAndDraftsGiveTheTokensOfEachPromptAlone) {
  const std::vector<Tokens> prompts{{5, 9, 2, 7, 5, 9, 11}, {3}, {8, 1, 4}};
  // Mistral's texts are long enough for its sliding window to drop slots.
  for (const auto& [name, count] : {std::pair("generate/mistral", 150), {"tiny_gpt2", 20}}) {
    const auto model = fixture_model(name);
    model->max_positions = std::max<std::int64_t>(model->max_positions, count + 7);
    std::vector<Tokens> whole;
    std::vector<Tokens> expected;
    for (const Tokens& prompt : prompts) {
      whole.push_back(continued_without_cache(*model, prompt, count));
      expected.emplace_back(whole.back().end() - count, whole.back().end());
    }
    const std::vector<GeneratorOptions> cases{
        {},
        {.batch_size = 2, .draft = std::make_shared<generate::LookupDraft>()},
        {.draft = std::make_shared<FaultyDraft>(whole), .proposals = 6},
        {.draft = std::make_shared<generate::ModelDraft>(fixture_model("generate/qwen3"))}};
    for (std::size_t i = 0; i < cases.size(); ++i) {
      GeneratorOptions options = cases[i];
      options.max_new_tokens = count;
      EXPECT_EQ(Generator(model, options).generate(prompts), expected) << name << ", case " << i;
    }
  }
}

TEST(Generator, ASeedGivesOneTextAndARightDraftSavesPasses) {
  const auto model = fixture_model("tiny_llama");
  GeneratorOptions options{
      .sampling = {.temperature = 2, .top_k = 20, .top_p = 0.9}, .seed = 7, .max_new_tokens = 17};
  const std::vector<Tokens> plain = Generator(model, options).generate({{1, 2}, {1, 2}});
  EXPECT_NE(plain[0], plain[1]);
  options.draft = std::make_shared<generate::ModelDraft>(model);
  options.agree = [](std::int64_t /*own*/) { return 7; };
  int passes = 0;
  EXPECT_EQ(Generator(model, options).generate({{1, 2}, {1, 2}}, [&](const auto&) { ++passes; }),
            plain);
  EXPECT_EQ(passes, 3);
  options.seed = 8;
  EXPECT_EQ(Generator(model, options).generate({{1, 2}})[0], plain[1]);
}

TEST(Generator, ADraftLetsGoOfItsModelWhileItRests) {
  const auto model = fixture_model("tiny_llama");
  std::weak_ptr<generate::LanguageModel> loaded;
  const auto load = [&] {
    auto copy = fixture_model("tiny_llama");
    loaded = copy;
    return copy;
  };
  const std::vector<std::int64_t> counts{2, 0, 0, 0, 2};
  std::size_t pass = 0;
  std::vector<std::pair<bool, std::int64_t>> held_and_accepted;
  Generator(model, {.max_new_tokens = 10,
                    .draft = std::make_shared<generate::ModelDraft>(load(), load),
                    .agree = [&](std::int64_t /*own*/) { return counts.at(pass++); }})
      .generate({{1, 2}}, [&](const generate::Step& step) {
        held_and_accepted.emplace_back(!loaded.expired(), step.accepted);
      });
  const decltype(held_and_accepted) expected{{true, 0},  {true, 2},  {true, 0},
                                             {false, 0}, {false, 0}, {true, 2}};
  EXPECT_EQ(held_and_accepted, expected);
}

TEST(Generator, SamplesHaveTheirProbabilities) {
  const at::Tensor scores = torch::tensor({0.1F, 0.4F, 0.3F, 0.2F}).log();
  const std::vector<std::pair<generate::Sampling, std::vector<float>>> cases{
      {{.temperature = 1}, {1, 4, 3, 2}},
      {{.temperature = 0.5}, {1, 16, 9, 4}},
      {{.temperature = 1, .top_k = 3}, {0, 4, 3, 2}},
      {{.temperature = 1, .top_p = 0.75}, {0, 4, 3, 2}},
      {{.temperature = 1, .top_k = 3, .top_p = 0.75}, {0, 4, 3, 0}}};
  constexpr int kSamples = 2000;
  for (const auto& [sampling, weights] : cases) {
    std::vector<float> counts(4);
    for (int i = 0; i < kSamples; ++i) ++counts.at(sampling.choose(scores, i % 40, i / 40));
    const at::Tensor expected = torch::tensor(weights) / torch::tensor(weights).sum();
    // Four standard deviations.
    const at::Tensor tolerance = 4 * (expected * (1 - expected) / kSamples).sqrt();
    EXPECT_TRUE(
        (torch::tensor(counts) / kSamples - expected).abs().le(tolerance).all().item<bool>())
        << c10::ArrayRef(counts) << " for " << c10::ArrayRef(weights);
  }
}

TEST(Generator, LookupContinuesTheLongestEarlierMatch) {
  generate::Texts texts{{0, {1, 2, 3, 4, 9, 2, 7, 1, 2}}, {1, {5, 6, 5}}, {2, {1, 2, 3}}};
  generate::LookupDraft().extend(texts, 3, {});
  EXPECT_EQ(texts[0], (Tokens{1, 2, 3, 4, 9, 2, 7, 1, 2, 3, 4, 9}));
  EXPECT_EQ(texts[1], (Tokens{5, 6, 5, 6, 5, 6}));
  EXPECT_EQ(texts[2], (Tokens{1, 2, 3}));
}

TEST(Generator, TheNumberOfProposalsIsCloseToTheBest) {
  // A pass takes 1 s, or its rows' time if that is more, give or take a tenth.
  for (const double chance : {0.0, 0.5, 0.8, 0.95}) {
    for (const auto& [draft, row] : {std::pair(0.03, 0.1), {0.3, 0.1}, {0.0, 1.0}, {0.9, 0.02}}) {
      double best = 1;
      for (int count = 1; count <= generate::kMostProposals; ++count) {
        const double tokens = (1 - std::pow(chance, count + 1)) / (1 - chance);
        best = std::min(best, (draft * count + std::max(1.0, row * (count + 1))) / tokens);
      }
      EXPECT_LT(seconds_per_token(chance, draft, row), 1.15 * best)
          << chance << ' ' << draft << ' ' << row;
    }
  }
}

TEST(Generator, TheProgramRunsABatchWithADraftAndEndsEachTextByItself) {
  const auto answers = nlohmann::json::parse(read_bytes(fixture("generate/answers.json")));
  const auto run = [](const std::vector<std::string>& more) {
    std::vector<std::string> words{"bigtorch-generate", fixture("generate/qwen2"),
                                   "--max-new-tokens", "16"};
    words.insert(words.end(), more.begin(), more.end());
    return Command(words);
  };
  const Command batch = run({"--prompt", "[a, b]", "--prompt", answers["prompt_text"], "--draft",
                             fixture("generate/qwen2.gguf"), "--max-memory", "cpu=12kB", "--json"});
  ASSERT_EQ(batch.status, 0) << batch.err;
  EXPECT_EQ(batch.json()["token_ids"].size(), 2U);
  EXPECT_EQ(batch.json()["token_ids"][1], answers["continuation"]);
  EXPECT_GT(batch.json()["accepted"], 0);
  const Command ids = run({"--token-ids", "1,2", "--token-ids", "1,2", "--draft", "lookup"});
  const std::string first = ids.out.substr(0, ids.out.find('\n'));
  EXPECT_EQ(std::ranges::count(first, ' '), 16);
  EXPECT_EQ(ids.out, first + "\n---\n" + first + "\n");
  EXPECT_TRUE(run({"--token-ids", "1", "--top-p", "0"}).refused("top-p"));
}

TEST(Simulated, ADecodingStepWaitsOnlyForItsLogits) {
  for (const LoadOptions& options :
       {LoadOptions{.device_map = {{"", 0}}},
        LoadOptions{.device_map = {{"", "cpu"}, {"lm_head", 0}}},
        LoadOptions{.device_map = {{"", 0}}, .compute_dtype = at::kDouble}}) {
    std::vector<std::int64_t> waits;
    Generator(fixture_model("tiny_llama", options), {.max_new_tokens = 4})
        .generate({{1, 2, 3}, {4}}, [&](const auto&) { waits.push_back(simulator::host_waits); });
    EXPECT_EQ(waits[3] - waits[2], 1);
  }
}

}  // namespace bigtorch
