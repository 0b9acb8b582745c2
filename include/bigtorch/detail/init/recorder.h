#pragma once

// Decides which of a constructor's ops are deferred, and records those. See Note [Deferred init].

#include <ATen/autocast_mode.h>

#include <memory>
#include <optional>
#include <vector>

#include "bigtorch/detail/core/accelerator.h"
#include "bigtorch/detail/core/system.h"
#include "bigtorch/detail/init/deferred.h"

namespace bigtorch::detail {

[[nodiscard]] inline bool is_random_fill(const Call& call) {
  return call.name() == "uniform_" || call.name() == "normal_";
}

/// Whether the op replaces every byte of its first argument's storage without reading any.
[[nodiscard]] inline bool overwrites_storage(const Call& call) {
  const bool fills = is_random_fill(call) || call.name() == "zero_" ||
                     (call.name() == "fill_" && !call[1].isTensor());
  return fills && covers_storage(call[0].toTensor());
}

class Recorder {
 public:
  explicit Recorder(std::int64_t eager_bytes) : eager_bytes_(eager_bytes) {}

  /// Defers an op that writes to one deferred tensor. Returns whether this was one.
  bool defer_write(Call& call) {
    const auto& writes = call.traits().writes;
    const std::size_t index = std::find(writes.begin(), writes.end(), true) - writes.begin();
    if (std::count(writes.begin(), writes.end(), true) != 1 || !call[index].isTensor() ||
        call.traits().reshapes_in_place || !is_deferred(call[index].toTensor())) {
      return false;
    }
    const at::Tensor target = call[index].toTensor();
    if (!call.traits().in_place) {
      // An `out` argument is resized if it has the wrong shape.
      const std::optional<Stack> predicted = predict(call);
      if (!predicted || predicted->size() != 1 || !same_view(predicted->front().toTensor(), target))
        return false;
    }
    Stack arguments = arguments_for_later(call);
    if (overwrites_storage(call))
      arguments[0] = stand_in(target, std::make_shared<Deferred>(target.storage()));
    const auto overwritten = deferred_of(arguments[index].toTensor());
    DeferredOp::add_result(record(call, std::move(arguments), target.device()), target,
                           overwritten);
    call.finish({target});
    return true;
  }

  /// Defers an op that makes a large tensor or reads a deferred one. Returns whether it did.
  bool defer_results(Call& call) {
    const std::optional<c10::Device> device = result_device(call);
    const std::optional<Stack> predicted = device ? predict(call) : std::nullopt;
    if (!device || !predicted || !std::all_of(predicted->begin(), predicted->end(), is_new))
      return false;
    const bool reads_deferred = !call.traits().reads_no_data && call.find(is_deferred).defined();
    if (!reads_deferred && is_made_at_once(call, predicted->front().toTensor(), *device))
      return false;
    if (reads_deferred && may_autocast(call, *device)) {
      // Autocast casts the inputs and calls the op again, and each of those calls comes back here.
      call.pass_down();
      return true;
    }
    const auto op = record(call, arguments_for_later(call), *device);
    Stack results;
    for (const auto& value : *predicted) {
      const auto bytes = static_cast<std::int64_t>(value.toTensor().storage().nbytes());
      results.emplace_back(
          view_like(value.toTensor(), make_storage(nullptr, bytes, *device, nullptr)));
      DeferredOp::add_result(op, results.back().toTensor());
    }
    call.finish(std::move(results));
    return true;
  }

  [[nodiscard]] std::shared_ptr<DeferredOp> record(const Call& call, Stack arguments,
                                                   c10::Device device) {
    for (c10::IValue& argument : arguments) {
      // A device without an index means the current one, which may change.
      if (argument.isDevice()) argument = with_index(argument.toDevice());
    }
    return std::make_shared<DeferredOp>(call.op(), std::move(arguments),
                                        random_.take(call, device));
  }

 private:
  /// torch::tensor(vector) fills a flat `empty` tensor through its pointer, so one of up to this
  /// size is allocated at once. It takes no RAM until it is touched.
  static constexpr std::int64_t kFlatEmptyBytes = 64 * kMiB;

  [[nodiscard]] bool is_made_at_once(const Call& call, const at::Tensor& result,
                                     c10::Device device) const {
    const bool is_flat_empty = call.name() == "empty" && result.dim() == 1 && device.is_cpu();
    return std::cmp_less_equal(result.nbytes(),
                               std::max(eager_bytes_, is_flat_empty ? kFlatEmptyBytes : 0));
  }

  /// Whether autocast is on, and applies to the op or could apply to the ops that it is made of.
  [[nodiscard]] static bool may_autocast(const Call& call, c10::Device device) {
    return at::autocast::is_autocast_enabled(device.type()) &&
           (call.op().hasKernelForDispatchKey(
                at::autocast::get_autocast_dispatch_key_from_device_type(device.type())) ||
            call.op().hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd));
  }

  [[nodiscard]] static Stack arguments_for_later(const Call& call) {
    const Unintercepted plain;
    Stack arguments = call.values();
    for (auto& argument : arguments) {
      map_tensors(argument, [&](const at::Tensor& tensor) {
        if (is_wrapped_number(tensor)) return tensor;
        if (call.traits().reads_no_data) {
          const auto bytes = static_cast<std::int64_t>(tensor.storage().nbytes());
          return view_like(tensor, make_storage(nullptr, bytes, tensor.device(), nullptr));
        }
        // A real input may change, or be freed by its owner, before the op runs.
        return is_deferred(tensor) ? stand_in(tensor, deferred_of(tensor))
                                   : tensor.detach().clone();
      });
    }
    return arguments;
  }

  /// The device on which the results belong, if the op could be deferred at all.
  [[nodiscard]] static std::optional<c10::Device> result_device(const Call& call) {
    const c10::IValue* device = call.argument("device");
    const at::Tensor input = call.find(is_deferred);
    if (device == nullptr && !input.defined()) return std::nullopt;
    if (device != nullptr && device->isDevice()) {
      return device->toDevice().is_meta() ? std::nullopt
                                          : std::optional(with_index(device->toDevice()));
    }
    const at::Tensor first =
        input.defined() ? input : call.find([](const at::Tensor&) { return true; });
    return first.defined() ? first.device() : c10::kCPU;
  }

  /// Runs the op on the meta device. Returns nothing unless that works and gives only tensors.
  [[nodiscard]] static std::optional<Stack> predict(const Call& call) {
    if (call.find([](const at::Tensor& t) { return t.is_meta() || !t.has_storage(); }).defined())
      return std::nullopt;
    for (const auto& result : call.op().schema().returns()) {
      if (result.type()->kind() != c10::TypeKind::TensorType) return std::nullopt;
    }
    const Unintercepted plain;
    Stack stack = call.values();
    for (std::size_t i = 0; i < stack.size(); ++i) {
      map_tensors(stack[i], [](const at::Tensor& tensor) {
        return is_wrapped_number(tensor) ? tensor : stand_in(tensor, deferred_of(tensor));
      });
      if (call.argument_name(i) == "device") stack[i] = c10::Device(c10::kMeta);
      if (call.argument_name(i) == "pin_memory" || stack[i].isGenerator()) stack[i] = c10::IValue();
    }
    try {
      call_on_stack(call.op(), stack);
    } catch (const c10::Error&) {
      return std::nullopt;
    }
    return stack.empty() ? std::nullopt : std::optional(std::move(stack));
  }

  /// Whether a predicted result has memory of its own, and not that of an input.
  [[nodiscard]] static bool is_new(const c10::IValue& value) {
    const at::Tensor& tensor = value.toTensor();
    return tensor.defined() && tensor.has_storage() && tensor.is_meta() && !is_deferred(tensor);
  }

  std::int64_t eager_bytes_;
  RandomReserve random_;
};

}  // namespace bigtorch::detail
