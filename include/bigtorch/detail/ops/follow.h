#pragma once

// Note [Activations follow weights]
// With an accelerator, resident weights are marked too, and so is each result on an accelerator.
// An op then runs where its weight is, and its other inputs are copied there. An op without a
// weight, such as a residual add, runs where this thread's last weight was.
//
// The marks stay when only one device computes, since a mask or positions may still come from the
// CPU. Most ops then have nothing to move, and are passed on after one look at their Operands.

#include <deque>
#include <optional>
#include <typeinfo>

#include "bigtorch/detail/memory/anchored.h"
#include "bigtorch/detail/memory/offloaded.h"
#include "bigtorch/detail/ops/op.h"

namespace bigtorch::detail {

/// One thread's recent copies of CPU tensors, so that a mask is not sent again for every layer. A
/// copy is reused only while the tensor has the same bytes, since a write through a pointer or
/// through `data()` shows nowhere else. A tensor on an accelerator is therefore always sent again.
class RecentUploads {
 public:
  [[nodiscard]] at::Tensor to(const at::Tensor& tensor, c10::Device device) {
    std::erase_if(uploads_, [](const Upload& upload) { return upload.storage.expired(); });
    const bool plain = tensor.is_cpu() && tensor.has_storage() && !tensor.requires_grad() &&
                       !tensor.is_conj() && !tensor.is_neg() && backing_as<Lent>(tensor) == nullptr;
    if (!plain || bytes(tensor).size() > kMostBytes) return tensor.to(device);
    const c10::Stream stream = current_stream(device);
    const auto known = std::find_if(uploads_.begin(), uploads_.end(), [&](const Upload& upload) {
      return upload.stream == stream &&
             upload.storage.lock().get() == tensor.storage().unsafeGetStorageImpl() &&
             same_view(upload.geometry, tensor);
    });
    if (known != uploads_.end()) {
      if (known->bytes == bytes(tensor) &&
          known->copy.is_inference() == c10::InferenceMode::is_enabled())
        return known->copy;
      uploads_.erase(known);
    }
    if (uploads_.size() == kMostUploads) uploads_.pop_back();
    // As lent memory, the copy never reaches the caller, who might change it.
    // Memory that is not pinned has been read when the call returns, so the host need not wait.
    const at::Tensor copy = tensor.to(device, /*non_blocking=*/!tensor.is_pinned());
    uploads_.push_front({tensor.storage().getWeakStorageImpl(),
                         view_like(tensor, make_storage(nullptr, 0, c10::kMeta, nullptr)),
                         std::string(bytes(tensor)), stream,
                         backed_by(std::make_shared<Lent>(), copy)});
    return uploads_.front().copy;
  }

 private:
  static constexpr std::size_t kMostUploads = 8;
  static constexpr std::size_t kMostBytes = 64 * kMiB;

  struct Upload {
    WeakStorage storage;
    at::Tensor geometry;
    std::string bytes;
    c10::Stream stream;
    at::Tensor copy;
  };

  [[nodiscard]] static std::string_view bytes(const at::Tensor& tensor) {
    return {static_cast<const char*>(tensor.const_data_ptr()),
            extent(tensor.sizes(), tensor.strides()) * tensor.itemsize()};
  }

  std::deque<Upload> uploads_;
};

struct ThreadPosition {
  /// Where this thread's last weight was.
  std::optional<c10::Device> device;
  RecentUploads uploads;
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
  const at::Tensor weight = call.find(
      [](const at::Tensor& t) { return backing_as<Anchored>(t) != nullptr || is_placeholder(t); });
  if (weight.defined()) return last = weight.device();
  const bool here = call.find([&](const at::Tensor& t) { return t.device() == last; }).defined();
  return here ? last : accelerated.device();
}

inline void move_inputs(const Call& call, c10::Device device) {
  if (call.traits().copies) return;
  const auto stays = [&](const at::Tensor& tensor) {
    const bool scalar = tensor.is_cpu() && tensor.dim() == 0 &&
                        (call.traits().pointwise || is_wrapped_number(tensor));
    return tensor.device() == device || scalar;
  };
  if (!call.find(std::not_fn(stays)).defined()) return;
  const Unintercepted plain;
  for (std::size_t i = 0; i < call.size(); ++i) {
    if (call.writes(i) || call.traits().read_on_host[i]) continue;
    map_tensors(call[i], [&](const at::Tensor& tensor) {
      return stays(tensor) ? tensor : thread_position().uploads.to(tensor, device);
    });
  }
}

inline void follow(const at::Tensor& result) {
  if (!result.is_cpu() && !result.is_meta() && !is_marked(result)) mark(result);
}

/// Marks the results that are on an accelerator. A parameter that Module::to has cast there stays a
/// weight that ops follow.
inline void follow_results(Call& call, c10::Device device, bool copies_anchor) {
  call.map([&](const at::Tensor& result) {
    // An anchor is a new tensor, which autograd would not know.
    if (copies_anchor && result.device() == device && !result.requires_grad())
      return anchored(result);
    follow(result);
    return result;
  });
}

/// Finds out in one look at each of an op's tensors whether it needs nothing from the library.
class Operands {
 public:
  void add(const at::Tensor& tensor) {
    if (tensor.is_cpu() && is_wrapped_number(tensor)) return;
    const auto* held = backing_of(tensor);
    const Backing* backing = held == nullptr ? nullptr : held->get();
    has_weight_ = has_weight_ || backing != nullptr;
    are_plain_ = are_plain_ && (backing == nullptr || typeid(*backing) == typeid(Anchored)) &&
                 device_.value_or(tensor.device()) == tensor.device();
    device_ = tensor.device();
  }

  /// True if they are activations and resident weights on one accelerator. The caller must then run
  /// the op unintercepted, and `follow` its results unless it writes to its arguments.
  [[nodiscard]] bool run_as_they_are(const OpTraits& op) const {
    if (!are_plain_ || !device_ || device_->is_cpu() || device_->is_meta() || op.reads_no_data)
      return false;
    // A copy of a weight may have to become a weight.
    if (has_weight_ && (op.copies || op.may_view)) return false;
    if (has_weight_ && !op.mutates) thread_position().device = device_;
    return true;
  }

 private:
  std::optional<c10::Device> device_;
  bool are_plain_ = true;
  bool has_weight_ = false;
};

/// Runs the op if it needs nothing from the library. Returns whether it did.
[[nodiscard]] inline bool run_if_together(Call& call) {
  Operands operands;
  call.each([&](const at::Tensor& tensor) { operands.add(tensor); });
  if (!operands.run_as_they_are(call.traits())) return false;
  const Unintercepted plain;
  call.pass_down();
  if (!call.traits().mutates) call.each(follow);
  return true;
}

}  // namespace bigtorch::detail
