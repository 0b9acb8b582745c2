#pragma once

// What an op may not do with a weight that has no memory of its own.

#include "bigtorch/detail/memory/anchored.h"
#include "bigtorch/detail/memory/offloaded.h"
#include "bigtorch/detail/ops/op.h"

namespace bigtorch::detail {

/// The name of a weight whose values an op only borrows, or null.
[[nodiscard]] inline const std::string* borrowed_name(const at::Tensor& tensor) {
  if (const auto* aligned = backing_as<Aligned>(tensor)) return &aligned->name;
  return is_placeholder(tensor) ? &weight_of(tensor).name : nullptr;
}

inline void refuse_writes(const Call& call) {
  call.each_written([&](const at::Tensor& tensor) {
    const std::string* name = borrowed_name(tensor);
    if (name == nullptr) return;
    const bool trains = !call.traits().mutates || last_component(*name) == "num_batches_tracked";
    fail("'", *name, "' is offloaded, so what ", call.name(),
         " writes to it would be lost. Keep it resident, or call undispatch_model first",
         trains ? "; for inference, call eval()" : "",
         call.name() == "set_" ? "; to load other weights, call load_checkpoint_and_dispatch" : "");
  });
}

/// The gradient of a borrowed weight would go to a copy of it.
inline void refuse_gradients(const Call& call) {
  if (!c10::GradMode::is_enabled()) return;
  call.each([](const at::Tensor& tensor) {
    const std::string* name = tensor.requires_grad() ? borrowed_name(tensor) : nullptr;
    if (name == nullptr) return;
    fail("'", *name,
         "' is offloaded, so it cannot be trained, but it requires a gradient. Freeze it and train "
         "an adapter, run the model under torch::NoGradGuard, or call undispatch_model first");
  });
}

/// A captured graph would replay the op on whatever the window holds by then.
inline void refuse_capture(const Call& call) {
  call.each([](const at::Tensor& tensor) {
    if (tensor.is_cpu() || !is_placeholder(tensor) || weight_of(tensor).streamed == nullptr ||
        !accelerator_hooks().is_capturing(current_stream(tensor.device()))) {
      return;
    }
    fail(weight_of(tensor).label(),
         " is streamed, so an op on it cannot be captured in a CUDA "
         "graph. Keep it on the GPU, or run this part of the model outside the graph");
  });
}

}  // namespace bigtorch::detail
