#pragma once

// accelerate's helpers for running out of memory.

#include <ATen/core/TensorBase.h>

#include <compare>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <string>
#include <type_traits>

#include "bigtorch/detail/core/api.h"
#include "bigtorch/error.h"

namespace bigtorch {

/// Gives back the memory that the allocators of the CPU and the accelerator hold but do not use.
BIGTORCH_API void clear_device_cache();

/// Empties each tensor, module holder, pointer or container, and then calls clear_device_cache.
template <class... Objects>
void release_memory(Objects&... objects) {
  const auto release = []<class Object>(Object& object) {
    // A default module holder would construct a new module.
    if constexpr (std::is_convertible_v<std::nullptr_t, Object> &&
                  !std::is_same_v<Object, std::string>) {
      object = nullptr;
    } else {
      object = Object();
    }
  };
  (release(objects), ...);
  clear_device_cache();
}

/// Whether the error says that the CPU or an accelerator ran out of memory.
[[nodiscard]] BIGTORCH_API bool should_reduce_batch_size(const std::exception& error);

/// Returns `function(batch_size)`. Whenever that runs out of memory, it clears the cache and calls
/// it again with `reduce(batch_size)`, by default nine tenths. Throws BudgetError once that is 0.
template <class Function>
decltype(auto) find_executable_batch_size(
    Function&& function, std::int64_t starting_batch_size = 128,
    const std::function<std::int64_t(std::int64_t)>& reduce = [](std::int64_t size) {
      return size * 9 / 10;
    }) {
  for (std::int64_t size = starting_batch_size; size > 0;) {
    clear_device_cache();
    try {
      return function(std::int64_t{size});
    } catch (const std::exception& error) {
      if (!should_reduce_batch_size(error)) throw;
    }
    const std::int64_t smaller = reduce(size);
    if (smaller >= size)
      detail::fail("the batch size ", size, " was not reduced but made ", smaller);
    size = smaller;
  }
  detail::fail<BudgetError>("no batch size from ", starting_batch_size, " down fits in memory");
}

/// Writes a size for people, such as "1.5 KB". As in accelerate, each unit is 1024 times the last.
[[nodiscard]] BIGTORCH_API std::string convert_bytes(std::int64_t size);

/// Identifies a storage. It is equal for tensors that share one, for as long as that lives.
struct StorageId {
  /// The type of the storage's device.
  c10::DeviceType device_type = c10::kCPU;
  /// The index of the storage's device, or -1 if it has none.
  int device_index = -1;
  /// A number that no other living storage on that device has.
  std::uintptr_t address = 0;
  /// The storage's size.
  std::int64_t bytes = 0;

  /// Compares every field, so that it can be the key of a std::map.
  auto operator<=>(const StorageId&) const = default;
};

/// Identifies a tensor's storage. It tells empty and streamed weights apart too, though they have
/// no data.
[[nodiscard]] BIGTORCH_API StorageId id_tensor_storage(const at::TensorBase& tensor);

}  // namespace bigtorch
