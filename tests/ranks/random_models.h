#pragma once

#include "ranks/threads.h"
#include "support/random_model.h"

namespace bigtorch {

inline SavedRandomModel saved_random_model(int seed) {
  torch::manual_seed(seed);
  return SavedRandomModel([=] {
    return std::make_shared<RandomModel>(seed, std::array{260, 110, 30, 30}.at(seed % 4));
  });
}

/// Each rank has its own random places or budget.
inline void expect_outputs_of_one_process(const SavedRandomModel& saved, int seed,
                                          const Ranks& ranks) {
  std::mt19937 random(8 * seed + ranks.rank());
  const LoadOptions options = random_options(*saved.reference, random);
  const OnRank own(saved, ranks, options);
  for (int pass = 0; pass < 3; ++pass) {
    const torch::InferenceMode inference(pass == 2);
    const torch::AutoGradMode grad(pass == 0);
    const at::Tensor tokens = (torch::arange(6 - 2 * pass) * 7 + seed).remainder(40).view({-1, 2});
    EXPECT_TRUE(close(own.model->forward(tokens), saved.reference->forward(tokens), 1e-4))
        << "seed " << seed;
  }
  for (const auto& [device, budget] : options.max_memory)
    EXPECT_LE(own.report.counters().peak_bytes.at(device), budget) << "seed " << seed;
}

}  // namespace bigtorch
