#include "bigtorch/detail/core/accelerator.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#ifdef BIGTORCH_WITH_CUDA
#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>
#endif

#include "bigtorch/detail/core/system.h"
#include "bigtorch/error.h"

namespace bigtorch::detail {

int accelerator_count() { return at::getAccelerator() ? at::accelerator::deviceCount() : 0; }

c10::Device accelerator_device(int index, std::optional<c10::DeviceType> type) {
  const int count = accelerator_count();
  if (index >= count || (type && type != at::getAccelerator())) {
    fail("there is no ", type ? c10::DeviceTypeName(*type, true) : "accelerator", " device ", index,
         ": this LibTorch sees ", count, " accelerators");
  }
  const c10::DeviceType kind = at::getAccelerator(true).value();
  at::globalContext().lazyInitDevice(kind);
  return {kind, static_cast<c10::DeviceIndex>(index)};
}

c10::Device with_index(c10::Device device) {
  if (device.has_index() || device.is_cpu() || device.is_meta()) return device;
  const bool present = accelerator_count() > 0 && device.type() == at::getAccelerator();
  return {device.type(), present ? at::accelerator::getDeviceIndex() : c10::DeviceIndex{0}};
}

std::optional<DeviceMemory> device_memory(int index) {
  try {
    const c10::DeviceIndex device = accelerator_device(index, std::nullopt).index();
    const auto [free, total] = at::accelerator::getMemoryInfo(device);
    DeviceMemory memory{static_cast<std::int64_t>(free), static_cast<std::int64_t>(total),
                        accelerator_hooks().is_integrated(index)};
    // The driver's figure leaves out the page cache, which the kernel gives up on demand.
    if (memory.is_host_memory) memory.free = std::min(available_ram(), memory.total);
    const auto stats = at::accelerator::getDeviceStats(device);
    const auto all = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    memory.free += stats.reserved_bytes[all].current - stats.allocated_bytes[all].current;
    return memory;
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

void set_current_device(c10::Device device) {
  c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
}

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

c10::Stream side_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getNewStream(device);
}

#ifdef BIGTORCH_WITH_CUDA
namespace {

/// A failure also sets the thread's last error, which torch would blame on its next launch.
bool succeeds(cudaError_t status) {
  if (status != cudaSuccess) (void)cudaGetLastError();
  return status == cudaSuccess;
}

AcceleratorHooks default_hooks() {
  return {[](void* data, std::size_t bytes) {
            return succeeds(cudaHostRegister(data, bytes, cudaHostRegisterPortable));
          },
          [](void* data) { succeeds(cudaHostUnregister(data)); },
          [](const c10::Stream& stream) {
            if (stream.device_type() != c10::kCUDA) return false;
            const c10::DeviceGuard guard(stream.device());
            cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
            return succeeds(cudaStreamIsCapturing(c10::cuda::CUDAStream(stream), &status)) &&
                   status != cudaStreamCaptureStatusNone;
          },
          [](int index) {
            int integrated = 0;
            return succeeds(cudaDeviceGetAttribute(&integrated, cudaDevAttrIntegrated, index)) &&
                   integrated != 0;
          }};
}

}  // namespace
#else
static AcceleratorHooks default_hooks() { return {}; }
#endif

AcceleratorHooks& accelerator_hooks() {
  static AcceleratorHooks hooks = default_hooks();
  return hooks;
}

}  // namespace bigtorch::detail
