#pragma once

// The accelerator, through c10's generic interfaces: one code path for every kind.

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <cstddef>
#include <cstdint>
#include <optional>

#include "bigtorch/detail/core/api.h"

namespace bigtorch::detail {

[[nodiscard]] BIGTORCH_API int accelerator_count();

/// Throws if this machine has no such device.
[[nodiscard]] BIGTORCH_API c10::Device accelerator_device(int index,
                                                          std::optional<c10::DeviceType> type);

/// Gives "cuda" the index of the current device.
[[nodiscard]] BIGTORCH_API c10::Device with_index(c10::Device device);

struct DeviceMemory {
  /// This counts the bytes that torch's allocator caches.
  std::int64_t free = 0;
  std::int64_t total = 0;
  /// Whether the device is integrated, so that its memory is the host's RAM.
  bool is_host_memory = false;
};

/// Returns nothing for a device that this process cannot open, because it is too full to hold a
/// context or another process has it in exclusive mode.
[[nodiscard]] BIGTORCH_API std::optional<DeviceMemory> device_memory(int index);

/// A new thread starts on device 0, and its first call would make a context there.
void set_current_device(c10::Device device);

[[nodiscard]] BIGTORCH_API c10::Stream current_stream(c10::Device device);
[[nodiscard]] BIGTORCH_API c10::Stream side_stream(c10::Device device);

/// What c10 has no generic interface for.
struct AcceleratorHooks {
  /// Page-locks our own memory; torch's pinned allocator would round it up to a power of two.
  bool (*pin)(void* data, std::size_t bytes) = [](void*, std::size_t) { return false; };
  void (*unpin)(void* data) = [](void*) {};
  /// Whether the stream's work is being recorded in a graph instead of run.
  bool (*is_capturing)(const c10::Stream& stream) = [](const c10::Stream&) { return false; };
  /// Whether the device has no memory but the host's.
  bool (*is_integrated)(int index) = [](int) { return false; };
};

/// CUDA's in a CUDA build. Another accelerator assigns its own before the first load.
[[nodiscard]] BIGTORCH_API AcceleratorHooks& accelerator_hooks();

}  // namespace bigtorch::detail
