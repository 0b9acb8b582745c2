#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>

#include <optional>

#include "bigtorch/detail/core/background.h"

namespace bigtorch::detail {

/// A point in the work of an accelerator's stream.
///
/// After each call, c10::Event selects the device that was current before, and under CUDA that
/// opens a context there: half a gigabyte of a GPU that the plan may not use. A DeviceGuard goes
/// back without opening one, so every call is made under a guard.
class Event {
 public:
  /// Marks the end of what the stream holds now.
  explicit Event(const c10::Stream& stream)
      : device_(stream.device()), event_(stream.device_type()) {
    const c10::DeviceGuard guard(device_);
    event_->record(stream);
  }
  ~Event() {
    clean_up([&] {
      const c10::DeviceGuard guard(device_);
      event_.reset();
    });
  }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  /// Makes later work on a stream of the same device wait for this point. The host does not wait.
  void block(const c10::Stream& stream) const {
    const c10::DeviceGuard guard(device_);
    event_->block(stream);
  }

  void synchronize() const {
    const c10::DeviceGuard guard(device_);
    event_->synchronize();
  }

 private:
  c10::Device device_;
  std::optional<c10::Event> event_;
};

}  // namespace bigtorch::detail
