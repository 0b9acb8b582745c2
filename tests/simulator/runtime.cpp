// The simulator's devices, streams, events and memory, as LibTorch asks for them.

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>
#include <map>

#include "bigtorch/detail/core/accelerator.h"
#include "simulator/streams.h"

namespace simulator {
namespace {

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

int index_of(c10::Device device) { return device.has_index() ? device.index() : current_device; }

/// CUDA's events select the current device again after each call, which opens a context there.
void touch_current_device() { totals.has_context[current_device] = true; }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  [[nodiscard]] c10::DeviceType type() const override { return kType; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  [[nodiscard]] c10::Device getDevice() const override { return {kType, current_device}; }
  [[nodiscard]] c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(current_device, index_of(device))};
  }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device = device.index();
  }

  [[nodiscard]] c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::UNSAFE, device, current_streams.at(index_of(device)));
  }
  [[nodiscard]] c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static std::atomic<int> next = 0;
    return c10::Stream(c10::Stream::UNSAFE, device, 1 + next++ % (kStreams - 1));
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const override {
    return c10::Stream(c10::Stream::UNSAFE, stream.device(),
                       std::exchange(current_streams.at(stream.device_index()), stream.id()));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    queue_of(stream.device_index(), stream.id()).drain();
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    touch_current_device();
    delete static_cast<Event*>(*event);
    *event = new Event(Event::record(queue_of(stream.device_index(), stream.id())));
  }
  void block(void* event, const c10::Stream& stream) const override {
    touch_current_device();
    if (event != nullptr)
      static_cast<Event*>(event)->block(queue_of(stream.device_index(), stream.id()));
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) static_cast<Event*>(event)->await();
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    touch_current_device();
    delete static_cast<Event*>(event);
  }
};

/// As in torch's CUDA allocator, a block is safe only on the stream that it was allocated on: it is
/// poisoned there, in order, when taken and when freed.
struct Block {
  Block(int device, std::size_t bytes)
      : device(device),
        queue(current_queue(device)),
        data(new std::byte[bytes + 256]),
        bytes(bytes) {
    totals.device[device].add(static_cast<std::int64_t>(bytes));
    ++totals.allocations;
    poison();
  }
  ~Block() {
    totals.device[device].add(-static_cast<std::int64_t>(bytes));
    for (Queue* user : users) Event::record(*user).block(queue);
    poison();
    // A wrong late use must read poison, not crash, so every stream keeps the memory a while.
    for (int i = 0; i < kDevices * kStreams; ++i)
      queue_of(i / kStreams, i % kStreams).push([kept = data] {});
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  void poison() {
    queue.push([data = data, bytes = bytes] { std::memset(data.get(), 0xFF, bytes + 256); });
  }

  int device;
  Queue& queue;
  std::shared_ptr<std::byte[]> data;  // NOLINT(modernize-avoid-c-arrays)
  std::size_t bytes;
  /// The streams that record_stream named.
  std::vector<Queue*> users;
};

void free_block(void* block) { delete static_cast<Block*>(block); }

struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    TORCH_CHECK_WITH(OutOfMemoryError, bytes <= getMemoryInfo(current_device).first,
                     "the simulated device is out of memory");
    auto* block = new Block(current_device, bytes);
    void* start = block->data.get();
    std::size_t room = bytes + 256;
    return {std::align(256, bytes, start, room), block, free_block, {kType, current_device}};
  }
  std::pair<std::size_t, std::size_t> getMemoryInfo(c10::DeviceIndex device) override {
    TORCH_CHECK(device != settings.busy_device, "the simulated device is busy or unavailable");
    return {settings.capacity - totals.device[device].now, settings.capacity.load()};
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*device*/) override {
    return {};
  }
  bool initialized() override { return true; }
  void copy_data(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/) const override {
    TORCH_CHECK(false, "not simulated");
  }
  /// Like CUDA's, it ignores memory that it did not hand out itself.
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    if (auto* block = data.cast_context<Block>(free_block))
      block->users.push_back(&queue_of(stream.device_index(), stream.id()));
  }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}
  void resetPeakStats(c10::DeviceIndex /*device*/) override {}
};

struct Hooks final : at::PrivateUse1HooksInterface {
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
};

std::mutex pinned_mutex;
std::map<const void*, std::size_t, std::greater<>> pinned_ranges;

bool pin(void* data, std::size_t bytes) {
  if (!settings.can_pin) return false;
  const std::lock_guard lock(pinned_mutex);
  pinned_ranges[data] = bytes;
  totals.pinned.add(static_cast<std::int64_t>(bytes));
  return true;
}

void unpin(void* data) {
  const std::lock_guard lock(pinned_mutex);
  totals.pinned.add(-static_cast<std::int64_t>(pinned_ranges.extract(data).mapped()));
}

}  // namespace

bool is_pinned(const void* data) {
  const std::lock_guard lock(pinned_mutex);
  const auto range = pinned_ranges.lower_bound(data);
  return range != pinned_ranges.end() &&
         data < static_cast<const std::byte*>(range->first) + range->second;
}

void install() {
  static Guard guard;
  static Allocator allocator;
  static Hooks hooks;
  c10::register_privateuse1_backend("sim");
  const c10::impl::DeviceGuardImplRegistrar registered(kType, &guard);
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(&hooks);
  register_kernels();
  bigtorch::detail::accelerator_hooks() = {
      pin, unpin, [](const c10::Stream&) { return settings.capturing.load(); }};
}

}  // namespace simulator
