#pragma once

#include <cstdint>
#include <functional>

#include "bigtorch/error.h"

namespace bigtorch {

/// Called on the caller's thread with the bytes done and the bytes in all. Return false to cancel,
/// which throws Cancelled.
using Progress = std::function<bool(std::int64_t done, std::int64_t total)>;

namespace detail {

inline void report_progress(const Progress& progress, std::int64_t done, std::int64_t total) {
  if (progress && !progress(done, total)) fail<Cancelled>("cancelled by the progress callback");
}

}  // namespace detail
}  // namespace bigtorch
