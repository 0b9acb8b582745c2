#pragma once

// The figures of one generation, as benchmarks/peer_generate.py defines them.

#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <nlohmann/json.hpp>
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

/// Mark once after the load, then after each token.
class Stopwatch {
 public:
  void mark() {
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_;
    seconds_.push_back(elapsed.count());
    bytes_read_.push_back(usage().ru_inblock * kBlock);
  }

  /// The median after the first token.
  [[nodiscard]] std::optional<double> seconds_per_token() const {
    std::vector<double> steps;
    for (std::size_t i = 2; i < seconds_.size(); ++i)
      steps.push_back(seconds_[i] - seconds_[i - 1]);
    if (steps.empty()) return std::nullopt;
    std::sort(steps.begin(), steps.end());
    return (steps[(steps.size() - 1) / 2] + steps[steps.size() / 2]) / 2;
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
    if (step)
      result["disk_read_bytes_per_token"] =
          (bytes_read_.back() - bytes_read_[1]) / (std::ssize(bytes_read_) - 2);
  }

 private:
  static constexpr std::int64_t kBlock = 512;

  static rusage usage() {
    rusage now{};
    getrusage(RUSAGE_SELF, &now);
    return now;
  }

  std::int64_t baseline_ = status_bytes("VmRSS");
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::vector<double> seconds_;
  std::vector<std::int64_t> bytes_read_;
};

}  // namespace generate
