#pragma once

// Note [Other dtypes]
// A graph has the dtypes of its export written into its casts, and a load may choose others.
//
// If the weights are now wider, such as fp32 for bf16, the new dtype takes the old one's place
// throughout. That would be wrong for narrower weights: in an fp32 graph, a cast back to the
// model's dtype looks like one that keeps positions or sums exact. So there each activation keeps
// its exported dtype. A product or a lookup computes in its weight's dtype and its result is cast
// back, a view passes the weight on, and any other op gets a cast of the weight.

#include "exported/graph.h"

namespace bigtorch::detail {

/// How one call differs from the export.
struct CallSetting {
  c10::Device device = c10::kCPU;
  /// The dtype that most weights had at export, and the one that they have now.
  at::ScalarType exported_dtype = at::kFloat;
  at::ScalarType weight_dtype = at::kFloat;
  /// Whether any parameter has another dtype than at export.
  bool converts = false;

  [[nodiscard]] bool widens() const {
    return c10::elementSize(weight_dtype) > c10::elementSize(exported_dtype);
  }

  /// The dtype of an activation that had this one at export.
  [[nodiscard]] at::ScalarType dtype_for(at::ScalarType exported) const {
    return exported == exported_dtype && widens() ? weight_dtype : exported;
  }
};

/// Takes one value for each input of the graph, and returns one for each output.
[[nodiscard]] Stack run_code(const Code& code, const CallSetting& setting, Stack inputs);

}  // namespace bigtorch::detail
