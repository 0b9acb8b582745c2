#pragma once

#include <c10/util/hash.h>

#include <string>

#include "bigtorch/detail/plan/cost.h"

namespace bigtorch::detail {

/// A weight that passes through a window.
struct StreamedWeight {
  std::string name;
  StoredWeight stored;
  WeightCost cost;
};

/// Some rows of a streamed weight: what an op asks a window for.
struct WeightRows {
  const StreamedWeight* weight = nullptr;
  RowRange rows{};

  [[nodiscard]] static WeightRows all_of(const StreamedWeight& weight) {
    return {&weight, weight.stored.all_rows()};
  }

  [[nodiscard]] std::int64_t footprint(c10::Device device) const {
    return detail::footprint(weight->stored, rows, !device.is_cpu());
  }

  bool operator==(const WeightRows&) const = default;
  struct Hash {
    std::size_t operator()(const WeightRows& key) const {
      return c10::get_hash(key.weight, key.rows.begin, key.rows.end);
    }
  };
};

using WantedRows = c10::SmallVector<WeightRows, 4>;

[[nodiscard]] inline std::int64_t footprint(c10::ArrayRef<WeightRows> wanted, c10::Device device) {
  std::int64_t bytes = 0;
  for (const WeightRows& rows : wanted) bytes += rows.footprint(device);
  return bytes;
}

}  // namespace bigtorch::detail
