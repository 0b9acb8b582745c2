#pragma once

// Note [Activations follow weights]
// With an accelerator, resident weights are marked too, and so is each result on an accelerator.
// An op then runs where its weight is, and its other inputs are copied there. An op without a
// weight, such as a residual add, runs where this thread's last weight was.

#include <cstring>
#include <deque>
#include <optional>

#include "bigtorch/detail/ops/op.h"
#include "bigtorch/detail/weight/weight.h"

namespace bigtorch::detail {

/// One thread's recent copies, so that a mask or a table is not sent again for every layer.
class RecentCopies {
 public:
  [[nodiscard]] at::Tensor to(const at::Tensor& tensor, c10::Device device) {
    std::erase_if(copies_, [](const Copy& copy) { return copy.storage.expired(); });
    // A change shows in a CPU tensor's bytes, even one made through a pointer; else in its version.
    const bool checkable = tensor.is_cpu() || !tensor.is_inference();
    const bool plain =
        tensor.has_storage() && !tensor.requires_grad() && !tensor.is_conj() && !tensor.is_neg();
    if (device.is_cpu() || !checkable || !plain || span(tensor) > kMostBytes)
      return tensor.to(device);
    const c10::Stream stream = current_stream(device);
    for (const Copy& copy : copies_) {
      if (copy.stream == stream && copy.is_of(tensor)) return copy.result;
    }
    std::erase_if(copies_, [&](const Copy& copy) {
      return copy.stream == stream && copy.has_view_of(tensor);
    });
    if (copies_.size() == kMostCopies) copies_.pop_back();
    copies_.push_front({tensor.storage().getWeakStorageImpl(),
                        view_like(tensor, make_storage(nullptr, 0, c10::kMeta, nullptr)),
                        stamp(tensor), stream, tensor.to(device)});
    return copies_.front().result;
  }

 private:
  static constexpr std::size_t kMostCopies = 8;
  static constexpr std::int64_t kMostBytes = 64 * kMiB;

  [[nodiscard]] static std::int64_t span(const at::Tensor& tensor) {
    return extent(tensor.sizes(), tensor.strides()) * tensor.element_size();
  }

  [[nodiscard]] static std::string stamp(const at::Tensor& tensor) {
    if (!tensor.is_cpu()) return std::to_string(tensor._version());
    return tensor.numel() == 0
               ? ""
               : std::string(static_cast<const char*>(tensor.const_data_ptr()), span(tensor));
  }

  struct Copy {
    WeakStorage storage;
    at::Tensor geometry;
    std::string stamp;
    c10::Stream stream;
    at::Tensor result;

    [[nodiscard]] bool has_view_of(const at::Tensor& tensor) const {
      return storage.lock().get() == tensor.storage().unsafeGetStorageImpl() &&
             same_view(geometry, tensor);
    }
    [[nodiscard]] bool is_of(const at::Tensor& tensor) const {
      return has_view_of(tensor) && result.is_inference() == c10::InferenceMode::is_enabled() &&
             stamp == RecentCopies::stamp(tensor);
    }
  };

  std::deque<Copy> copies_;
};

struct ThreadPosition {
  std::optional<c10::Device> device;
  RecentCopies copies;
};

[[nodiscard]] inline ThreadPosition& thread_position() {
  thread_local ThreadPosition position;
  return position;
}

/// Where the op runs, or nothing if no accelerator is involved.
[[nodiscard]] inline std::optional<c10::Device> execution_device(const Call& call) {
  const at::Tensor accelerated =
      call.find([](const at::Tensor& t) { return !t.is_cpu() && !t.is_meta(); });
  if (!accelerated.defined()) return std::nullopt;
  std::optional<c10::Device> written;
  call.each_written([&](const at::Tensor& t) { written = written.value_or(t.device()); });
  if (written) return written;
  auto& last = thread_position().device;
  const at::Tensor weight = call.find([](const at::Tensor& t) {
    return backing_as<Anchored>(t) != nullptr || backing_as<Offloaded>(t) != nullptr;
  });
  if (weight.defined()) return last = weight.device();
  const bool here = call.find([&](const at::Tensor& t) { return t.device() == last; }).defined();
  return here ? last : accelerated.device();
}

inline void move_inputs(const Call& call, c10::Device device) {
  if (call.name() == "copy_" || call.name() == "_to_copy") return;
  const auto stays = [&](const at::Tensor& tensor) {
    const bool scalar = tensor.is_cpu() && tensor.dim() == 0 &&
                        (call.traits().pointwise || is_wrapped_number(tensor));
    return tensor.device() == device || scalar;
  };
  if (!call.find(std::not_fn(stays)).defined()) return;
  const Unintercepted plain;
  for (std::size_t i = 0; i < call.size(); ++i) {
    const std::string& name = call.argument_name(i);
    const bool read_on_host = name == "batch_sizes" || name.ends_with("lengths");
    if (call.traits().writes[i] || read_on_host) continue;
    map_tensors(call[i], [&](const at::Tensor& tensor) {
      return stays(tensor) ? tensor : thread_position().copies.to(tensor, device);
    });
  }
}

}  // namespace bigtorch::detail
