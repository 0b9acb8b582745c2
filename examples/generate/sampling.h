#pragma once

// Note [One text for each seed]
// A token is sampled by adding Gumbel noise to its scaled scores and taking the largest, which
// gives each token exactly its probability. The noise depends only on the seed and on the token's
// place in the text. So a choice is a function of the logits, as a greedy one is: a draft that adds
// the same noise usually picks the same token, and its proposals are checked by comparing them. The
// text does not depend on how many tokens were proposed, which differs from run to run.

#include <ATen/CPUGeneratorImpl.h>
#include <torch/types.h>

#include <array>
#include <limits>
#include <random>

namespace generate {

/// The settings apply in this order, as they do in transformers.
struct Sampling {
  /// The scores are divided by this. 0 always takes the best token.
  double temperature = 0;
  /// Keeps only this many of the best tokens, and any that tie with the last. 0 keeps all.
  std::int64_t top_k = 0;
  /// Keeps the fewest best tokens whose probabilities add up to this.
  double top_p = 1;

  /// Chooses new token number `index` of a text from fp32 scores on the CPU.
  [[nodiscard]] std::int64_t choose(const torch::Tensor& scores, std::uint64_t seed,
                                    std::int64_t index) const {
    if (temperature == 0) return scores.argmax().item<std::int64_t>();
    const torch::Tensor scaled = (scores - scores.max()).to(torch::kDouble) / temperature;
    return (scaled + noise(scores.numel(), seed, index))
        .masked_fill(scaled < lowest_kept(scaled), -std::numeric_limits<double>::infinity())
        .argmax()
        .item<std::int64_t>();
  }

 private:
  [[nodiscard]] double lowest_kept(const torch::Tensor& scaled) const {
    if (top_k == 0 && top_p >= 1) return std::numeric_limits<double>::lowest();
    const std::int64_t count = top_k == 0 ? scaled.numel() : std::min(top_k, scaled.numel());
    const torch::Tensor best = std::get<0>(scaled.topk(count));
    const torch::Tensor total = scaled.masked_select(scaled >= best[-1]).exp().sum();
    const auto short_of_p = (best.exp().cumsum(0) < total * top_p).sum().item<std::int64_t>();
    return best[std::min(short_of_p, count - 1)].item<double>();
  }

  [[nodiscard]] static torch::Tensor noise(std::int64_t count, std::uint64_t seed,
                                           std::int64_t index) {
    // LibTorch's generator takes 32 bits of its seed.
    std::array<std::uint32_t, 1> mixed{};
    std::seed_seq{seed, seed >> 32, static_cast<std::uint64_t>(index)}.generate(mixed.begin(),
                                                                                mixed.end());
    const auto generator = at::make_generator<at::CPUGeneratorImpl>(mixed[0]);
    return torch::rand({count}, generator, torch::kDouble).log_().neg_().log_().neg_();
  }
};

}  // namespace generate
