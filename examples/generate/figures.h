#pragma once

// What bigtorch-generate says about memory and speed, to people and as JSON.

#include <bigtorch/offload/report.h>
#include <bigtorch/ranks/ranks.h>

#include <iomanip>

#include "cli/terminal.h"
#include "generator.h"
#include "measure.h"

namespace generate {

inline void show_placement(const bigtorch::LoadReport& report) {
  std::cerr << "resident " << terminal::human_bytes(report.resident_bytes) << ", streamed "
            << terminal::human_bytes(report.streamed_bytes) << " through a window of "
            << terminal::human_bytes(report.window_bytes) << ";";
  for (const auto& [device, bytes] : report.counters().peak_bytes) {
    std::cerr << (device.is_accelerator() ? " gpu " : " ") << device << ": "
              << terminal::human_bytes(bytes);
  }
  std::cerr << "\n\n";
}

/// The sums over all steps.
struct Totals {
  std::int64_t tokens = 0;
  std::int64_t passes = 0;
  std::int64_t proposed = 0;
  std::int64_t accepted = 0;

  void add(const Step& step, Stopwatch& watch) {
    std::int64_t made = 0;
    for (const auto& [number, text] : step.tokens) made += std::ssize(text);
    watch.mark(step.is_first ? 0 : made);
    *this = {tokens + made, passes + 1, proposed + step.proposed, accepted + step.accepted};
  }
};

inline void show_figures(const Totals& totals, const Stopwatch& watch,
                         const GeneratorOptions& options) {
  std::cerr << std::setprecision(3) << '\n'
            << totals.tokens << " tokens, the first after " << watch.ready_seconds() << " s";
  if (const auto step = watch.seconds_per_token())
    std::cerr << ", then " << 1 / *step << " tokens/s";
  if (totals.proposed > 0)
    std::cerr << "; " << totals.accepted << " of " << totals.proposed << " proposals accepted";
  if (options.sampling.temperature > 0) std::cerr << "; seed " << options.seed;
  std::cerr << '\n';
}

inline void add_figures_of_each_rank(nlohmann::ordered_json& result,
                                     const bigtorch::LoadReport& report,
                                     const bigtorch::Ranks& ranks) {
  nlohmann::ordered_json own = result;
  own["resident_bytes"] = report.resident_bytes;
  own["bytes_read"] = report.counters().bytes_read;
  for (const char* key : {"resident_bytes", "streamed_bytes", "bytes_read",
                          "disk_read_bytes_per_token", "peak_rss_bytes", "baseline_rss_bytes"}) {
    const std::vector<std::int64_t> all = ranks.all_gather(own.value(key, std::int64_t{0}));
    for (std::size_t rank = 0; rank < all.size(); ++rank) result["ranks"][rank][key] = all[rank];
  }
}

inline void show_json(const std::vector<Tokens>& texts, const Totals& totals,
                      const Stopwatch& watch, const GeneratorOptions& options,
                      const bigtorch::LoadReport& report,
                      const std::optional<bigtorch::Ranks>& ranks) {
  nlohmann::ordered_json result{{"token_ids", texts}};
  if (texts.size() == 1) result["token_ids"] = texts[0];
  watch.add_to(result);
  result["streamed_bytes"] = report.streamed_bytes;
  result["stall_s"] = report.counters().stall_seconds;
  result["passes"] = totals.passes;
  result["proposed"] = totals.proposed;
  result["accepted"] = totals.accepted;
  if (options.sampling.temperature > 0) result["seed"] = options.seed;
  if (ranks) add_figures_of_each_rank(result, report, *ranks);
  std::cout << result.dump() << '\n';
}

}  // namespace generate
