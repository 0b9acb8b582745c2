#include "bigtorch/checkpoint/packing.h"

#include "bigtorch/detail/weight/composite_of.h"
#include "bigtorch/detail/weight/packed.h"

namespace bigtorch {

std::optional<Packing> packing_of(const LazyTensor& tensor) {
  const std::optional<detail::StoredWeight> weight = detail::packed_weight(tensor);
  if (!weight) return std::nullopt;
  return Packing{std::string(weight->codec->format()), weight->bytes()};
}

bool holds_codes(const LazyTensor& tensor) {
  return detail::quantised_weight_in(tensor) != nullptr;
}

}  // namespace bigtorch
