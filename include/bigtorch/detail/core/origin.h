#pragma once

// Where a buffer's values came from, which decides whether a checkpoint may lack it. A *computed*
// buffer, such as a causal mask, is complete when its constructor ends. Any other, such as a
// running mean, only stands in for trained values.

#include <cstdint>

#include "bigtorch/detail/core/torch_internals.h"

namespace bigtorch::detail {

enum class Origin : std::uint8_t {
  /// The constructor did not run under an init guard.
  kUnknown,
  /// The constructor made it without random numbers.
  kComputed,
  /// It was a computed buffer, until other values replaced the constructor's.
  kComputedThenLoaded,
  /// It is random or unfilled, or holds loaded values.
  kArbitrary,
  /// Python keeps it out of the state dict, so no checkpoint has it, whatever it holds.
  kNeverSaved,
};

/// The record belongs to the tensor and not to its data, so it survives Module::to.
void set_origin(const at::Tensor& tensor, Origin origin);

/// Records that a buffer is about to be given `value`.
void note_overwrite(const at::Tensor& buffer, const at::Tensor& value);

/// Whether a buffer still holds what its constructor computed, so that a checkpoint may lack it.
[[nodiscard]] bool is_computed_buffer(const at::Tensor& buffer);

/// Whether an init guard saw the constructor compute the buffer. A load keeps such a buffer's
/// dtype.
[[nodiscard]] bool was_computed_in_constructor(const at::Tensor& buffer);

}  // namespace bigtorch::detail
