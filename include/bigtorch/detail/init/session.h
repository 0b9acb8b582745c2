#pragma once

// Routes the ops of one init guard on one thread. See Note [Deferred init].

#include <vector>

#include "bigtorch/detail/init/finish.h"
#include "bigtorch/detail/init/recorder.h"
#include "bigtorch/init/empty_weights.h"

namespace bigtorch::detail {

class InitSession {
 public:
  /// `outer` is the session of an enclosing guard, whose tensors an inner constructor may use.
  InitSession(Placement target, const InitOptions& options, InitSession* outer)
      : target_(target.device()),
        options_(options),
        outer_(outer),
        recorder_(options.eager_bytes) {}

  void handle(Call& call) {
    const OpTraits& traits = call.traits();
    if (call.name() == "_has_compatible_shallow_copy_type" || call.name() == "requires_grad_")
      return call.run();
    if (call.name() == "set_") return set_storage(call);
    if (traits.may_view || (traits.reshapes_in_place && !call.name().starts_with("resize"))) {
      if (is_printing(call)) make_real(call[0].toTensor());
      call.pass_down();
      return call.each([&](const at::Tensor& result) { track(result); });
    }
    const bool is_random = traits.random || (!traits.reads_no_data && reads_random(call));
    call.each_written([&](const at::Tensor& tensor) {
      NewStorage* record = record_of(tensor);
      if (record == nullptr) return;
      record->is_random = record->is_random || is_random;
      if (record->postponed_fill && overwrites_storage(call)) record->postponed_fill = nullptr;
    });
    c10::SmallVector<const c10::StorageImpl*, 4> inputs;
    call.each([&](const at::Tensor& tensor) {
      inputs.push_back(storage_of(tensor));
      NewStorage* record = traits.reads_no_data ? nullptr : record_of(tensor);
      if (record != nullptr) record->run_postponed_fill();
    });
    if (traits.mutates) {
      if (!recorder_.defer_write(call) && !postpone_fill(call)) run_now(call);
      return;
    }
    if (copies_small_part(call) || !recorder_.defer_results(call)) run_now(call);
    call.each([&](const at::Tensor& result) {
      if (result.has_storage() && std::count(inputs.begin(), inputs.end(), storage_of(result)) == 0)
        add_result(call, result, is_random);
    });
  }

  void finish(const ModuleTree* model) {
    InitFinisher(storages_, target_, options_.include_buffers).finish(model, tensors_);
  }

 private:
  /// Filling a tensor of up to this size takes no longer than postponing the fill.
  static constexpr std::size_t kFilledAtOnceBytes = 4096;

  [[nodiscard]] NewStorage* record_of(const at::Tensor& tensor) {
    for (InitSession* session = this; session != nullptr; session = session->outer_) {
      const auto found = session->storages_.find(storage_of(tensor));
      if (found != session->storages_.end()) return &found->second;
    }
    return nullptr;
  }

  [[nodiscard]] bool is_random(const at::Tensor& tensor) {
    const NewStorage* record = record_of(tensor);
    return record != nullptr && record->is_random;
  }

  [[nodiscard]] bool reads_random(const Call& call) {
    return call.find([&](const at::Tensor& tensor) { return is_random(tensor); }).defined();
  }

  [[nodiscard]] bool is_small(const at::Tensor& tensor) const {
    return static_cast<std::int64_t>(tensor.nbytes()) <= options_.eager_bytes;
  }

  [[nodiscard]] bool may_be_parameter(const at::Tensor& tensor) {
    return tensor.requires_grad() || is_random(tensor) || is_unfilled(tensor);
  }

  /// operator<< asks for `to(kCPU, kDouble)`, and reads the result through its data pointer.
  [[nodiscard]] bool is_printing(const Call& call) {
    return call.name() == "to" && call.op().schema().overload_name() == "device" &&
           call[1].toDevice().is_cpu() && call[2].toScalarType() == at::kDouble &&
           (is_small(call[0].toTensor()) || !may_be_parameter(call[0].toTensor()));
  }

  /// A small copy of a large buffer is usually made in order to read it.
  [[nodiscard]] bool copies_small_part(const Call& call) {
    return (call.name() == "clone" || call.name() == "_to_copy") && is_small(call[0].toTensor()) &&
           !may_be_parameter(call[0].toTensor());
  }

  void make_real(const at::Tensor& tensor) {
    if (NewStorage* record = record_of(tensor)) record->run_postponed_fill();
    if (is_deferred(tensor)) compute(tensor.storage());
  }

  void run_now(Call& call) {
    if (!call.traits().reads_no_data) call.each([&](const at::Tensor& t) { make_real(t); });
    call.run();
  }

  /// LibTorch's `set_` asks both storages for their data pointers, though it needs neither.
  void set_storage(Call& call) {
    const at::Tensor self = call[0].toTensor();
    if (call.size() == 2 && call[1].isTensor()) {
      const at::Tensor source = call[1].toTensor();
      if ((is_deferred(self) || is_deferred(source)) &&
          self.options().type_equal(source.options())) {
        swap_in(self, source);
        track(self);
        return call.finish({self});
      }
    }
    if (call.size() > 1 && call[1].isStorage()) compute(call[1].toStorage());
    run_now(call);
    track(self);
  }

  /// Filling the biases of a large model would take longer than all the rest of its construction.
  bool postpone_fill(Call& call) {
    if (!is_random_fill(call) || !target_.is_meta()) return false;
    const at::Tensor tensor = call[0].toTensor();
    NewStorage* record = record_of(tensor);
    if (record == nullptr || !tensor.requires_grad() || !is_pointer_unused(tensor.storage()))
      return false;
    Stack arguments = call.values();
    arguments[0] = view_like(tensor, tensor.storage());
    record->postponed_fill = recorder_.record(call, std::move(arguments), tensor.device());
    call.finish({tensor});
    return true;
  }

  void add_result(const Call& call, const at::Tensor& result, bool is_random) {
    const bool is_new =
        storages_
            .try_emplace(storage_of(result),
                         NewStorage{result.storage().getWeakStorageImpl(), is_random})
            .second;
    track(result);
    if (!is_new || call.name().find("empty") == std::string::npos) return;
    note_unfilled(result);
    // A caller who raises eager_bytes means to read such tensors through their pointers.
    const bool was_asked_for = is_small(result) && options_.eager_bytes > InitOptions().eager_bytes;
    if (result.nbytes() > kFilledAtOnceBytes && !was_asked_for && can_stamp(result))
      watch_pointer(result.storage());
  }

  void track(const at::Tensor& tensor) {
    if (tensors_.size() == tensors_.capacity()) {
      std::erase_if(tensors_, [](const WeakTensor& weak) { return weak.expired(); });
      std::erase_if(storages_, [](const auto& entry) { return entry.second.storage.expired(); });
      tensors_.reserve(2 * tensors_.size() + 64);
    }
    tensors_.push_back(weak_tensor(tensor));
  }

  c10::Device target_;
  InitOptions options_;
  InitSession* outer_;
  Recorder recorder_;
  std::vector<WeakTensor> tensors_;
  NewStorages storages_;
};

}  // namespace bigtorch::detail
