#include <ATen/DeviceAccelerator.h>
#include <malloc.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>
#include <new>

#include "bigtorch/detail/core/accelerator.h"
#include "bigtorch/util/memory.h"

namespace bigtorch {

void clear_device_cache() {
  ::malloc_trim(0);
  if (detail::accelerator_count() > 0) at::accelerator::emptyCache();
}

bool should_reduce_batch_size(const std::exception& error) {
  if (dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
      dynamic_cast<const std::bad_alloc*>(&error) != nullptr)
    return true;
  // These have no class of their own, and TorchScript passes on only the text of any error.
  constexpr std::array kTexts{" out of memory.", "MPS backend out of memory",
                              "DefaultCPUAllocator: can't allocate memory",
                              "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED."};
  const std::string_view message = error.what();
  return std::ranges::any_of(
      kTexts, [&](const char* text) { return message.find(text) != std::string_view::npos; });
}

std::string convert_bytes(std::int64_t size) {
  if (size < 1024) return detail::text(size, " bytes");
  constexpr std::array kUnits{"KB", "MB", "GB", "TB", "PB"};
  double value = static_cast<double>(size) / 1024;
  std::size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  std::string number = detail::text(std::fixed, std::setprecision(2), value);
  if (number.ends_with('0')) number.pop_back();
  return number + " " + kUnits.at(unit);
}

StorageId id_tensor_storage(const at::TensorBase& tensor) {
  if (!tensor.has_storage()) detail::fail("id_tensor_storage needs a dense tensor");
  return {tensor.device().type(), tensor.device().index(),
          reinterpret_cast<std::uintptr_t>(tensor.storage().unsafeGetStorageImpl()),
          static_cast<std::int64_t>(tensor.storage().nbytes())};
}

}  // namespace bigtorch
