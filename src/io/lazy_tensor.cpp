#include "bigtorch/checkpoint/lazy_tensor.h"

#include "bigtorch/detail/io/fill.h"

namespace bigtorch {

at::Tensor LazyTensor::read(std::optional<at::ScalarType> dtype) const {
  const std::string name = pieces().empty() || !pieces()[0].file
                               ? "a tensor"
                               : "a tensor of " + pieces()[0].file->name();
  return detail::read_tensors({{&name, this, dtype.value_or(dtype_), c10::kCPU}})[0];
}

}  // namespace bigtorch
