#pragma once

// One init_empty_weights scope on one thread. See Note [Deferred init].

#include <cstring>
#include <memory>
#include <unordered_map>
#include <vector>

#include "bigtorch/detail/core/accelerator.h"
#include "bigtorch/detail/core/origin.h"
#include "bigtorch/detail/init/tape.h"
#include "bigtorch/detail/weight/hollow.h"
#include "bigtorch/init/empty_weights.h"

namespace bigtorch::detail {

[[nodiscard]] inline bool is_random_fill(const Call& call) {
  return call.name() == "uniform_" || call.name() == "normal_";
}

class InitSession {
 public:
  /// Nested sessions share a tape, since an inner constructor may use an outer one's tensors.
  InitSession(Placement target, const InitOptions& options, const InitSession* outer)
      : target_(target.device()),
        options_(options),
        tape_(outer != nullptr ? outer->tape_ : std::make_shared<Tape>()) {}

  void handle(Call& call) {
    const OpTraits& traits = call.traits();
    const bool resizes = call.name().starts_with("resize");
    if (call.name() == "_has_compatible_shallow_copy_type" || call.name() == "requires_grad_")
      return call.run();
    if (traits.may_view || (traits.reshapes_in_place && !resizes)) {
      call.pass_down();
      return call.each([&](const at::Tensor& result) { track(result); });
    }
    const bool arbitrary =
        traits.random ||
        (!traits.reads_no_data &&
         call.find([&](const at::Tensor& t) { return is_arbitrary(t); }).defined());
    std::vector<const c10::StorageImpl*> inputs;
    call.each([&](const at::Tensor& t) { inputs.push_back(storage_of(t)); });
    call.each_written([&](const at::Tensor& t) {
      if (Birth* birth = birth_of(t)) birth->arbitrary = birth->arbitrary || arbitrary;
    });

    const bool deferred = traits.mutates ? defer_write(call) : defer_results(call);
    if (!deferred) run_now(call);
    if (traits.mutates) return;
    call.each([&](const at::Tensor& result) {
      if (!result.has_storage() || std::count(inputs.begin(), inputs.end(), storage_of(result)) > 0)
        return;
      const bool unfilled = call.name().find("empty") != std::string::npos;
      if (unfilled && !deferred) stamp_unfilled(result);
      births_.insert_or_assign(storage_of(result), Birth{result.storage().getWeakStorageImpl(),
                                                         arbitrary, unfilled && deferred});
      track(result);
    });
  }

  /// Sends the parameters to the target and makes all else real. Without a model, a parameter is
  /// what requires a gradient.
  void finish(const ModuleTree* model) {
    const Unintercepted plain;
    std::vector<at::Tensor> alive;
    for (const auto& weak : tracked_) {
      if (at::Tensor tensor = lock(weak); tensor.defined()) alive.push_back(std::move(tensor));
    }
    std::unordered_map<const c10::StorageImpl*, Move> moves;
    const auto choose = [&](const at::Tensor& tensor, bool is_parameter, const std::string& name) {
      if ((is_parameter || options_.include_buffers) && birth_of(tensor) != nullptr) {
        moves.try_emplace(storage_of(tensor), Move{tensor.storage(), name});
      }
    };
    if (model == nullptr) {
      for (const auto& tensor : alive)
        choose(tensor, tensor.requires_grad() && tensor.is_leaf(), "");
    } else {
      for (const auto& node : model->nodes()) {
        if (node.is_module()) continue;
        choose(node.tensor, node.is_parameter(), node.name);
        alive.push_back(node.tensor);
      }
    }
    settle(alive, moves);
  }

 private:
  /// A storage that was made in this session.
  struct Birth {
    WeakStorage storage;
    /// Its values are random, or come from such.
    bool arbitrary = false;
    /// It is deferred, and its first writer leaves it unfilled.
    bool unfilled = false;
  };

  /// One storage on the target for each source storage, so that ties and views survive.
  struct Move {
    c10::Storage from;
    std::string name;
    c10::Storage to{};
  };

  /// Written at the start of an unfilled tensor, to see whether anything ever fills it.
  static constexpr std::uint32_t kUnfilled = 0x7FD5A3C1;

  [[nodiscard]] static const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
    return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
  }

  [[nodiscard]] static bool can_stamp(const at::Tensor& tensor) {
    return tensor.is_cpu() && tensor.storage().nbytes() >= sizeof kUnfilled &&
           backing_of(tensor) == nullptr;
  }

  static void stamp_unfilled(const at::Tensor& tensor) {
    if (can_stamp(tensor))
      std::memcpy(tensor.storage().mutable_data(), &kUnfilled, sizeof kUnfilled);
  }

  [[nodiscard]] Birth* birth_of(const at::Tensor& tensor) {
    const auto birth = births_.find(storage_of(tensor));
    return birth == births_.end() ? nullptr : &birth->second;
  }

  [[nodiscard]] bool is_arbitrary(const at::Tensor& tensor) {
    const Birth* birth = birth_of(tensor);
    return birth != nullptr && birth->arbitrary;
  }

  [[nodiscard]] bool is_unfilled(const at::Tensor& tensor) {
    if (const auto* deferred = backing_as<Deferred>(tensor))
      return birth_of(tensor)->unfilled && deferred->writers.size() == 1;
    return can_stamp(tensor) &&
           std::memcmp(tensor.storage().data(), &kUnfilled, sizeof kUnfilled) == 0;
  }

  void track(const at::Tensor& tensor) {
    if (tracked_.size() == tracked_.capacity()) {
      std::erase_if(tracked_, [](const WeakTensor& weak) { return weak.expired(); });
      std::erase_if(births_, [](const auto& birth) { return birth.second.storage.expired(); });
      tracked_.reserve(2 * tracked_.size() + 64);
    }
    tracked_.push_back(weak_tensor(tensor));
  }

  void run_now(Call& call) {
    call.each([&](const at::Tensor& tensor) {
      if (call.traits().reads_no_data || !is_deferred(tensor)) return;
      tape_->replay({deferred_of(tensor)}, /*may_change=*/true);
    });
    call.run();
  }

  bool defer_write(Call& call) {
    const auto& writes = call.traits().writes;
    if (!call.traits().in_place || call.traits().reshapes_in_place || !call[0].isTensor() ||
        std::count(writes.begin(), writes.end(), true) > 1) {
      return false;
    }
    const at::Tensor target = call[0].toTensor();
    if (!is_deferred(target)) {
      // Filling the biases of a large model would take longer than all the rest.
      if (!is_random_fill(call) || birth_of(target) == nullptr || target.is_meta()) return false;
      const bool is_small = static_cast<std::int64_t>(target.nbytes()) <= options_.eager_bytes;
      if (is_small && (!target.requires_grad() || options_.eager_bytes > InitOptions().eager_bytes))
        return false;
      Tape::defer(target.storage(), /*keep=*/!is_whole(target));
    }
    tape_->record(call, {});
    call.finish({target});
    return true;
  }

  /// The device on which the results belong, if the op could be deferred at all.
  [[nodiscard]] static std::optional<c10::Device> result_device(const Call& call) {
    const c10::IValue* device = call.argument("device");
    const at::Tensor input = call.find(is_deferred);
    if (device == nullptr && !input.defined()) return std::nullopt;
    if (call.find([](const at::Tensor& t) { return t.is_meta() || !t.has_storage(); }).defined())
      return std::nullopt;
    if (device != nullptr && device->isDevice()) {
      return device->toDevice().is_meta() ? std::nullopt
                                          : std::optional(with_index(device->toDevice()));
    }
    const at::Tensor first =
        input.defined() ? input : call.find([](const at::Tensor&) { return true; });
    return first.defined() ? first.device() : c10::kCPU;
  }

  /// The op's results on the meta device, or nothing if it has no such kernel or gives other
  /// values.
  [[nodiscard]] static std::optional<Stack> predict(const Call& call) {
    const Unintercepted plain;
    Stack stack = call.values();
    for (std::size_t i = 0; i < stack.size(); ++i) {
      map_tensors(stack[i], stand_in);
      if (call.argument_name(i) == "device") stack[i] = c10::Device(c10::kMeta);
      if (call.argument_name(i) == "pin_memory") stack[i] = c10::IValue();
    }
    for (const auto& result : call.op().schema().returns()) {
      if (result.type()->kind() != c10::TypeKind::TensorType) return std::nullopt;
    }
    try {
      call.op().callBoxed(stack);
    } catch (const c10::Error&) {
      return std::nullopt;
    }
    const auto is_fresh = [](const c10::IValue& value) {
      const at::Tensor& tensor = value.toTensor();
      return tensor.defined() && tensor.has_storage() && tensor.is_meta() && !is_deferred(tensor);
    };
    return !stack.empty() && std::all_of(stack.begin(), stack.end(), is_fresh)
               ? std::optional(stack)
               : std::nullopt;
  }

  bool defer_results(Call& call) {
    const auto device = result_device(call);
    const auto predicted = device ? predict(call) : std::nullopt;
    if (!device || !predicted) return false;
    if (call.traits().reads_no_data || !call.find(is_deferred).defined()) {
      const at::Tensor& first = predicted->front().toTensor();
      // torch::tensor(vector) fills a flat empty tensor through its pointer. Untouched, it is free.
      const bool flat_empty = call.name() == "empty" && first.dim() == 1 && device->is_cpu();
      const std::int64_t limit = flat_empty
                                     ? std::max<std::int64_t>(options_.eager_bytes, kFlatEmptyBytes)
                                     : std::int64_t{options_.eager_bytes};
      if (static_cast<std::int64_t>(first.nbytes()) <= limit) return false;
    }
    std::vector<at::Tensor> results;
    for (const auto& value : *predicted) {
      const auto bytes = static_cast<std::int64_t>(value.toTensor().storage().nbytes());
      results.push_back(
          view_like(value.toTensor(), make_storage(nullptr, bytes, *device, nullptr)));
      Tape::defer(results.back().storage(), /*keep=*/false);
    }
    tape_->record(call, results);
    call.finish({results.begin(), results.end()});
    return true;
  }

  void settle(const std::vector<at::Tensor>& alive,
              std::unordered_map<const c10::StorageImpl*, Move>& moves) {
    std::vector<std::shared_ptr<Deferred>> kept;
    for (const at::Tensor& tensor : alive) {
      const Birth* birth = birth_of(tensor);
      if (birth == nullptr) continue;
      const auto move = moves.find(storage_of(tensor));
      if (!tensor.requires_grad() && (move == moves.end() || !target_.is_meta())) {
        set_origin(tensor, birth->arbitrary || is_unfilled(tensor) ? Origin::kArbitrary
                                                                   : Origin::kComputed);
      }
      if (move != moves.end()) {
        swap_in(tensor, moved(tensor, move->second));
      } else if (auto deferred = deferred_of(tensor)) {
        kept.push_back(std::move(deferred));
      }
    }
    moves.clear();
    // An outer session may still need the ops that read these.
    tape_->replay(std::move(kept), /*may_change=*/tape_.use_count() > 1);
  }

  [[nodiscard]] at::Tensor moved(const at::Tensor& tensor, Move& move) {
    const auto bytes = static_cast<std::int64_t>(tensor.storage().nbytes());
    if (!move.to && target_.is_meta()) {
      move.to = make_storage(nullptr, bytes, c10::kMeta, nullptr);
      make_empty(move.to, move.name);
    } else if (!move.to) {
      if (auto deferred = deferred_of(tensor))
        tape_->replay({std::move(deferred)}, /*may_change=*/true);
      move.to = view_of(move.from, at::kByte, {bytes}).to(target_).storage();
      move.from = {};
    }
    at::Tensor result = view_like(tensor, move.to);
    if (target_.is_meta()) mark(result);
    return result;
  }

  static constexpr std::int64_t kFlatEmptyBytes = 64 * kMiB;

  c10::Device target_;
  InitOptions options_;
  std::shared_ptr<Tape> tape_;
  std::vector<WeakTensor> tracked_;
  /// The weak pointer keeps each address from being used again.
  std::unordered_map<const c10::StorageImpl*, Birth> births_;
};

}  // namespace bigtorch::detail
