#pragma once

// Note [Deferred init]
// Sending every factory to the meta device would lose the tables that constructors compute. So
// small tensors are computed at once, and a large one gets a storage without data, with a tape of
// the ops that would have filled it. A storage is replayed when its values are asked for, or at the
// end if it is no parameter. Each op runs at most once.

#include <ATen/ops/zeros.h>

#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "bigtorch/detail/core/geometry.h"
#include "bigtorch/detail/ops/op.h"

namespace bigtorch::detail {

/// Stands behind a deferred storage, and behind its stand-ins on the tape.
struct Deferred : Backing {
  explicit Deferred(const c10::Storage& storage)
      : visible(storage.getWeakStorageImpl()),
        device(storage.device()),
        bytes(static_cast<std::int64_t>(storage.nbytes())) {}

  WeakStorage visible;
  c10::Device device;
  std::int64_t bytes;
  /// What the ops that have run so far left.
  c10::Storage data;
  std::vector<std::size_t> writers;
  std::vector<std::size_t> readers;
};

[[nodiscard]] inline std::shared_ptr<Deferred> deferred_of(const at::Tensor& tensor) {
  const auto* backing = backing_of(tensor);
  return backing == nullptr ? nullptr : std::dynamic_pointer_cast<Deferred>(*backing);
}

[[nodiscard]] inline bool is_deferred(const at::Tensor& tensor) {
  return backing_as<Deferred>(tensor) != nullptr;
}

/// A meta tensor of the same geometry. For a deferred tensor it refers to the same record.
[[nodiscard]] inline at::Tensor stand_in(const at::Tensor& tensor) {
  if (is_wrapped_number(tensor)) return tensor;
  const auto bytes = static_cast<std::int64_t>(tensor.storage().nbytes());
  return view_like(tensor, make_storage(nullptr, bytes, c10::kMeta, deferred_of(tensor)));
}

class Tape {
 public:
  /// From now on the storage's data is on the tape. `keep` says that its present bytes matter.
  static void defer(const c10::Storage& storage, bool keep) {
    const auto deferred = std::make_shared<Deferred>(storage);
    if (keep) {
      deferred->data = make_storage(nullptr, deferred->bytes, deferred->device, nullptr);
      move_data(storage, deferred->data);
    }
    hollow_out(storage, deferred,
               "this tensor is not filled until init_empty_weights ends. To use its data pointer "
               "in a constructor, raise InitOptions::eager_bytes above its size");
  }

  /// Records the call as the writer of `results`, and of whatever it changes in place.
  void record(const Call& call, const std::vector<at::Tensor>& results) {
    const std::size_t index = steps_.size();
    Step step{call.op(), call.values(), {}};
    call.each([&](const at::Tensor& tensor) {
      if (auto* deferred = backing_as<Deferred>(tensor)) deferred->readers.push_back(index);
    });
    call.each_written(
        [&](const at::Tensor& t) { backing_as<Deferred>(t)->writers.push_back(index); });
    const Unintercepted plain;
    for (auto& argument : step.arguments) {
      // A real input may change, or be freed by its owner, before the replay.
      map_tensors(argument, [](const at::Tensor& t) {
        return is_deferred(t) || is_wrapped_number(t) ? stand_in(t) : t.detach().clone();
      });
    }
    for (const at::Tensor& result : results) {
      backing_as<Deferred>(result)->writers.push_back(index);
      step.results.push_back(stand_in(result));
    }
    steps_.emplace_back(std::move(step));
  }

  /// Makes these storages real. With `may_change`, earlier ops that read them run first too.
  void replay(std::vector<std::shared_ptr<Deferred>> wanted, bool may_change) {
    std::set<std::size_t> needed;
    std::set<std::shared_ptr<Deferred>> involved;
    while (!wanted.empty()) {
      const std::shared_ptr<Deferred> deferred = std::move(wanted.back());
      wanted.pop_back();
      if (!involved.insert(deferred).second) continue;
      for (const std::size_t index : deferred->writers) need(index, needed, wanted);
      for (std::size_t i = 0; may_change && i < deferred->readers.size(); ++i)
        need(deferred->readers[i], needed, wanted);
    }
    // Temporaries are held by their steps alone, and go with the last of them.
    std::erase_if(involved, [](const auto& deferred) { return deferred->visible.expired(); });
    const Unintercepted plain;
    const c10::InferenceMode ordinary(false);
    const c10::NoGradGuard no_grad;
    for (const std::size_t index : needed) run(*std::exchange(steps_[index], std::nullopt));
    for (const auto& deferred : involved) reveal(*deferred);
  }

 private:
  struct Step {
    c10::OperatorHandle op;
    Stack arguments;
    std::vector<at::Tensor> results;
  };

  void need(std::size_t index, std::set<std::size_t>& needed,
            std::vector<std::shared_ptr<Deferred>>& wanted) const {
    const auto& step = steps_[index];
    if (!step || !needed.insert(index).second) return;
    const auto want = [&](const at::Tensor& tensor) {
      if (auto deferred = deferred_of(tensor)) wanted.push_back(std::move(deferred));
    };
    for (const auto& argument : step->arguments) for_each_tensor(argument, want);
    for (const auto& result : step->results) want(result);
  }

  static const c10::Storage& data_of(Deferred& deferred) {
    if (!deferred.data)
      deferred.data =
          at::zeros({deferred.bytes}, at::TensorOptions(at::kByte).device(deferred.device))
              .storage();
    return deferred.data;
  }

  static void run(Step step) {
    // The stand-ins keep their records, and so the data, alive while the op runs.
    Stack stack = step.arguments;
    for (auto& argument : stack) {
      map_tensors(argument, [](const at::Tensor& tensor) {
        auto* deferred = backing_as<Deferred>(tensor);
        return deferred == nullptr ? tensor : view_like(tensor, data_of(*deferred));
      });
    }
    step.op.callBoxed(stack);
    auto result = step.results.begin();
    for (const auto& value : stack) {
      for_each_tensor(value, [&](const at::Tensor& tensor) {
        if (result != step.results.end()) keep(tensor, *result++);
      });
    }
  }

  /// Takes the result's own storage where that has the predicted layout.
  static void keep(const at::Tensor& result, const at::Tensor& predicted) {
    Deferred& deferred = *backing_as<Deferred>(predicted);
    const bool as_predicted =
        same_view(result, predicted) && result.storage().use_count() == 1 &&
        static_cast<std::int64_t>(result.storage().nbytes()) == deferred.bytes;
    if (as_predicted) {
      deferred.data = result.storage();
    } else {
      view_like(predicted, data_of(deferred)).copy_(result);
    }
  }

  /// Gives the data to the storage that the constructor sees, unless that became something else.
  void reveal(Deferred& deferred) const {
    const c10::Storage visible(deferred.visible.lock());
    if (!visible || backing_as<Deferred>(view_of(visible, at::kByte, {0})) != &deferred) return;
    const bool still_read =
        std::any_of(deferred.readers.begin(), deferred.readers.end(),
                    [&](std::size_t index) { return steps_[index].has_value(); });
    const c10::Storage data = data_of(deferred);
    deferred.data =
        still_read ? view_of(data, at::kByte, {deferred.bytes}).clone().storage() : c10::Storage();
    move_data(data, visible);
  }

  std::vector<std::optional<Step>> steps_;
};

}  // namespace bigtorch::detail
