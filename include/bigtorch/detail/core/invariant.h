#pragma once

#include "bigtorch/error.h"

namespace bigtorch::detail {

/// Checks something that only a fault in the library can break. It stays on in release builds,
/// since an error is better than a wrong result.
inline void check_invariant(bool holds, const char* what) {
  if (!holds) fail("internal error in bigtorch, please report it: expected that ", what);
}

}  // namespace bigtorch::detail
