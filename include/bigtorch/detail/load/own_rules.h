#pragma once

#include "bigtorch/checkpoint/rules.h"
#include "bigtorch/detail/core/api.h"

namespace bigtorch::detail {

/// A model that knows under which other names checkpoints store its tensors, and which of them it
/// can do without.
class BIGTORCH_API HasOwnRules {
 public:
  virtual ~HasOwnRules() = default;
  [[nodiscard]] virtual const KeyRules& own_rules() const = 0;
  [[nodiscard]] virtual bool never_reads(const at::Tensor& tensor) const = 0;
};

}  // namespace bigtorch::detail
