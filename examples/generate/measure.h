#pragma once

// The figures of one generation, as benchmarks/peer_generate.py defines them.

#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

namespace generate {

/// A field of /proc/self/status. ru_maxrss would include the peak of the parent process.
inline std::int64_t status_bytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field)) return std::stoll(line.substr(field.size() + 1)) * 1024;
  }
  return 0;
}

template <class Work>
double seconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// Mark once after the load, then after each pass of the model.
class Stopwatch {
 public:
  /// `tokens` are those that the pass made, or 0 for a pass over prompts, which does not count.
  void mark(std::int64_t tokens = 1) {
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_;
    const std::int64_t bytes_read = usage().ru_inblock * kBlock;
    if (seconds_.size() > 1 && tokens > 0) {
      steps_.push_back(elapsed.count() - seconds_.back());
      step_tokens_.push_back(tokens);
      step_bytes_ += bytes_read - bytes_read_;
    }
    seconds_.push_back(elapsed.count());
    bytes_read_ = bytes_read;
  }

  /// The median after the first token, or the mean if some passes made more tokens than others.
  [[nodiscard]] std::optional<double> seconds_per_token() const {
    if (steps_.empty()) return std::nullopt;
    if (std::ranges::min(step_tokens_) != std::ranges::max(step_tokens_)) return mean();
    std::vector<double> steps = steps_;
    std::sort(steps.begin(), steps.end());
    return (steps[(steps.size() - 1) / 2] + steps[steps.size() / 2]) /
           static_cast<double>(2 * step_tokens_[0]);
  }

  [[nodiscard]] double ready_seconds() const { return seconds_.at(1); }

  void add_to(nlohmann::ordered_json& result) const {
    const auto step = seconds_per_token();
    result["load_s"] = seconds_.at(0);
    result["ready_s"] = ready_seconds();
    result["s_per_token"] = step ? nlohmann::ordered_json(*step) : nlohmann::ordered_json();
    result["peak_rss_bytes"] = status_bytes("VmHWM");
    result["disk_read_bytes"] = usage().ru_inblock * kBlock;
    result["disk_written_bytes"] = usage().ru_oublock * kBlock;
    result["baseline_rss_bytes"] = baseline_;
    if (!step) return;
    result["disk_read_bytes_per_token"] = step_bytes_ / tokens();
    result["mean_s_per_token"] = mean();
  }

 private:
  static constexpr std::int64_t kBlock = 512;

  [[nodiscard]] std::int64_t tokens() const {
    return std::reduce(step_tokens_.begin(), step_tokens_.end());
  }

  [[nodiscard]] double mean() const {
    return std::reduce(steps_.begin(), steps_.end()) / static_cast<double>(tokens());
  }

  static rusage usage() {
    rusage now{};
    getrusage(RUSAGE_SELF, &now);
    return now;
  }

  std::int64_t baseline_ = status_bytes("VmRSS");
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::vector<double> seconds_;
  std::int64_t bytes_read_ = 0;
  /// The passes after the first token.
  std::vector<double> steps_;
  std::vector<std::int64_t> step_tokens_;
  std::int64_t step_bytes_ = 0;
};

}  // namespace generate
