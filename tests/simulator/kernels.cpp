// Every op of the simulator is the CPU's, run late on the current stream.

#include <ATen/EmptyTensor.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <torch/library.h>
#include <torch/torch.h>

#include "bigtorch/detail/core/geometry.h"
#include "bigtorch/detail/ops/op.h"
#include "simulator/streams.h"

namespace simulator {
namespace {

using bigtorch::detail::for_each_tensor;
using bigtorch::detail::map_tensors;
using bigtorch::detail::Stack;

/// The same memory as a CPU tensor that owns nothing, as a kernel's pointer owns nothing.
at::Tensor raw(const at::Tensor& tensor) {
  return at::from_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(),
                       tensor.scalar_type());
}

void launch(int device, double seconds, std::function<void()> work) {
  current_queue(device).push([seconds, work = std::move(work)] {
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
    const c10::InferenceMode plain;
    work();
  });
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<c10::Device> device, std::optional<bool> /*pinned*/) {
  const c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(device->type()),
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> layout, std::optional<c10::Device> device,
                 std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  return empty_strided(sizes, at::empty(sizes, at::kMeta, format).strides(), dtype, layout, device,
                       pinned);
}

const at::Tensor& resize_empty(const at::Tensor& self, c10::IntArrayRef sizes,
                               std::optional<at::MemoryFormat> format) {
  if (self.sizes() == sizes) return self;
  TORCH_CHECK(self.numel() == 0, "the simulator resizes only empty tensors");
  const at::Tensor fresh = at::empty(sizes, self.options(), format);
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
  self.unsafeGetTensorImpl()->set_sizes_and_strides(fresh.sizes(), fresh.strides(), 0);
  return self;
}

/// With CUDA's rules: only a copy from pinned memory reads its source late, and one between devices
/// runs on the source's stream, ordered both ways with the target's.
at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const int device = from.is_cpu() ? to.get_device() : from.get_device();
  const bool across = !from.is_cpu() && !to.is_cpu() && from.device() != to.device();
  at::Tensor source = raw(from);
  if (from.is_cpu()) {
    const bool pinned = is_pinned(from.const_data_ptr());
    (pinned ? totals.pinned_upload_bytes : totals.pageable_upload_bytes) +=
        static_cast<std::int64_t>(from.nbytes());
    if (!pinned) source = source.clone();
  }
  if (across) Event::record(current_queue(to.get_device())).block(current_queue(device));
  launch(device, static_cast<double>(to.nbytes()) / settings.copy_bytes_per_second,
         [source, target = raw(to)] { target.copy_(source); });
  if (across) Event::record(current_queue(device)).block(current_queue(to.get_device()));
  if (to.is_cpu() || (from.is_cpu() && !non_blocking)) current_queue(device).drain();
  return to;
}

c10::Device common_device(const c10::OperatorHandle& op, const Stack& arguments) {
  std::optional<c10::Device> device;
  for (const auto& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (tensor.is_cpu() && (tensor.dim() == 0 || op.schema().name().starts_with("aten::index")))
        return;
      TORCH_CHECK(device.value_or(tensor.device()) == tensor.device(), op.schema().name(),
                  " got tensors on ", *device, " and ", tensor.device());
      device = tensor.device();
    });
  }
  return device.value();
}

template <class Map>
Stack on_cpu(Stack arguments, const Map& map) {
  for (auto& argument : arguments) {
    map_tensors(argument, [&](const at::Tensor& tensor) {
      return !tensor.is_cpu()                              ? map(tensor)
             : bigtorch::detail::is_wrapped_number(tensor) ? tensor
                                                           : tensor.clone();
    });
  }
  return arguments;
}

/// The op's results on the CPU. They have the right shapes, and values too where the host must
/// wait.
Stack rehearse(const c10::OperatorHandle& op, const Stack& arguments, Stack& used, int device) {
  const bool waits =
      op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  if (waits) current_queue(device).drain();
  Stack results = used = on_cpu(arguments, [&](const at::Tensor& tensor) {
    const auto span = bigtorch::detail::extent(tensor.sizes(), tensor.strides());
    return waits ? raw(tensor).clone()
                 : at::zeros({span}, tensor.scalar_type())
                       .as_strided(tensor.sizes(), tensor.strides());
  });
  op.callBoxed(results);
  return results;
}

void run_late(const c10::OperatorHandle& op, Stack* stack) {
  const bigtorch::detail::OpTraits traits(op);
  if (traits.may_view) return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  const Stack arguments = torch::jit::pop(*stack, traits.writes.size());
  const c10::Device device = common_device(op, arguments);
  Stack used;
  Stack results = rehearse(op, arguments, used, device.index());

  for (auto& result : results) {
    map_tensors(result, [&](const at::Tensor& tensor) {
      for (std::size_t i = 0; i < used.size(); ++i) {
        if (traits.writes[i] && used[i].isTensor() && used[i].toTensor().is_same(tensor))
          return resize_empty(arguments[i].toTensor(), tensor.sizes(), {});
      }
      return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(device));
    });
  }
  stack->insert(stack->end(), results.begin(), results.end());
  launch(device.index(), settings.kernel_microseconds * 1e-6,
         [op, values = on_cpu(arguments, raw), targets = on_cpu(results, raw)]() mutable {
           bigtorch::detail::call_on_stack(op, values);
           for (std::size_t i = 0; i < values.size(); ++i) {
             if (values[i].isTensor() && values[i].toTensor().defined())
               targets[i].toTensor().copy_(values[i].toTensor());
           }
         });
}

void record_stream(at::Tensor& self, c10::Stream stream) {
  c10::getDeviceAllocator(self.device().type())->recordStream(self.storage().data_ptr(), stream);
}

bool can_share_data(const at::Tensor& /*self*/, const at::Tensor& /*other*/) { return true; }

}  // namespace

void register_kernels() {
  const auto library = [](const char* name, c10::DispatchKey key) -> torch::Library& {
    static auto& all = *new std::deque<torch::Library>;
    return all.emplace_back(torch::Library::IMPL, name, key, __FILE__, __LINE__);
  };
  library("_", c10::DispatchKey::PrivateUse1)
      .fallback(torch::CppFunction::makeFromBoxedFunction<&run_late>());
  library("aten", c10::DispatchKey::PrivateUse1)
      .impl("empty.memory_format", empty)
      .impl("empty_strided", empty_strided)
      .impl("resize_", resize_empty)
      .impl("record_stream", record_stream)
      .impl("_copy_from", copy_from)
      .impl("convolution", torch::CppFunction::makeFromBoxedFunction<&run_late>())
      .impl("convolution_backward", torch::CppFunction::makeFromBoxedFunction<&run_late>())
      .impl("_has_compatible_shallow_copy_type", can_share_data);
  library("aten", c10::DispatchKey::AutogradPrivateUse1)
      .impl("_has_compatible_shallow_copy_type", can_share_data);
}

}  // namespace simulator
