#pragma once

// What the programs share: sizes and bars for people, and how a refusal ends the process.

#include <bigtorch/error.h>
#include <bigtorch/progress.h>
#include <c10/util/Exception.h>
#include <malloc.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <cstdio>
#include <iostream>
#include <string>

namespace terminal {

inline std::string human_bytes(std::int64_t bytes) {
  constexpr std::array kUnits{"B", "kB", "MB", "GB", "TB", "PB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; value >= 1000 && unit + 1 < kUnits.size(); ++unit) value /= 1000;
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.*f %s", unit == 0 ? 0 : 2, value, kUnits.at(unit));
  return text.data();
}

inline std::string bar(std::int64_t part, std::int64_t whole) {
  constexpr int kWidth = 30;
  const double share = whole > 0 ? static_cast<double>(part) / static_cast<double>(whole) : 0;
  const int filled = std::clamp(static_cast<int>(std::lround(share * kWidth)), 0, kWidth);
  return "[" + std::string(filled, '#') + std::string(kWidth - filled, '.') + "]";
}

/// Redraws on a terminal. Elsewhere it prints the finished bar once.
inline bigtorch::Progress progress_bar(std::string label) {
  return [label = std::move(label), live = isatty(STDERR_FILENO) == 1, shown = std::int64_t{-1}](
             std::int64_t done, std::int64_t total) mutable {
    const std::int64_t percent = total > 0 ? done * 100 / total : 100;
    if (percent == shown || (!live && percent < 100)) return true;
    shown = percent;
    std::cerr << (live ? "\r" : "") << label << ' ' << bar(done, total) << ' ' << human_bytes(done)
              << " of " << human_bytes(total) << (percent == 100 ? "  \n" : "  ") << std::flush;
    return true;
  };
}

/// By default glibc moves blocks of up to 32 MiB into its heap, where the holes between activations
/// can double the memory of the process. Large blocks go back to the system instead. The top of the
/// heap is kept, or each token would give it back and fault it in again.
inline void keep_the_heap_small(int large_block = 1 << 20) {
  if (std::getenv("MALLOC_MMAP_THRESHOLD_") != nullptr) return;
  mallopt(M_MMAP_THRESHOLD, large_block);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
}

/// LLVM's and Intel's OpenMP threads spin for 200 ms after each op, and so through every wait for
/// the disk, whose own work then has fewer cores. This must come before the first op.
inline void let_idle_threads_sleep() {
  if (std::getenv("OMP_WAIT_POLICY") == nullptr) setenv("KMP_BLOCKTIME", "200us", /*replace=*/0);
}

/// Calls `define(app)`, then parses, which runs the app's callbacks. A refusal is a line on stderr
/// and exit status 1.
template <class Define>
int run_program(const char* name, int argc, char** argv, const Define& define) noexcept {
  const auto refuse = [&](const char* cause) {
    std::cerr << name << ": " << bigtorch::printable(cause) << '\n';
    return 1;
  };
  keep_the_heap_small();
  let_idle_threads_sleep();
  try {
    CLI::App app("", name);
    define(app);
    try {
      app.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app.exit(error) == 0 ? 0 : 1;
    }
    return std::cout.flush() ? 0 : refuse("cannot write the output");
  } catch (const c10::Error& error) {
    return refuse(error.what_without_backtrace());
  } catch (const std::exception& error) {
    return refuse(error.what());
  }
}

}  // namespace terminal
