#pragma once

// Note [Deferred init]
// Sending every factory to the meta device would lose the buffers that constructors compute. So a
// small tensor is computed at once, and a large one is *deferred*: its storage has no data, and
// refers to the op that would have filled it. That op refers to its inputs as they were when it was
// called, so a write in place starts a new version of a storage and leaves the old one to its
// readers. A storage is computed when its values are asked for, or at the end if it is no
// parameter. Only the ops that it depends on run then, and each op runs at most once.

#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>

#include <memory>
#include <vector>

#include "bigtorch/detail/core/geometry.h"
#include "bigtorch/detail/init/op_state.h"

namespace bigtorch::detail {

class DeferredOp;

/// One version of a deferred storage's contents.
struct Deferred : Backing {
  explicit Deferred(const c10::Storage& storage)
      : device(storage.device()), bytes(static_cast<std::int64_t>(storage.nbytes())) {}

  /// Returns the data, which is zeros if no op has written any.
  const c10::Storage& data_or_zeros() {
    if (!data) data = at::zeros({bytes}, at::TensorOptions(at::kByte).device(device)).storage();
    return data;
  }

  [[nodiscard]] c10::Storage copy_of_data() {
    return view_of(data_or_zeros(), at::kByte, {bytes}).clone().storage();
  }

  c10::Device device;
  std::int64_t bytes;
  /// The op that gives the data. It is null once that has run.
  std::shared_ptr<DeferredOp> producer;
  c10::Storage data;
  /// Whether it comes straight from a factory such as `empty`.
  bool is_unfilled = false;
};

[[nodiscard]] inline std::shared_ptr<Deferred> deferred_of(const at::Tensor& tensor) {
  const auto* backing = backing_of(tensor);
  return backing == nullptr ? nullptr : std::dynamic_pointer_cast<Deferred>(*backing);
}

[[nodiscard]] inline bool is_deferred(const at::Tensor& tensor) {
  return backing_as<Deferred>(tensor) != nullptr;
}

/// Returns a meta tensor of the same geometry, which refers to `version`.
[[nodiscard]] inline at::Tensor stand_in(const at::Tensor& tensor,
                                         std::shared_ptr<Deferred> version) {
  const auto bytes = static_cast<std::int64_t>(tensor.storage().nbytes());
  return view_like(tensor, make_storage(nullptr, bytes, c10::kMeta, std::move(version)));
}

/// A recorded call, with stand-ins for its deferred arguments.
class DeferredOp {
 public:
  DeferredOp(c10::OperatorHandle op, Stack arguments, RandomNumbers numbers)
      : op_(std::move(op)), arguments_(std::move(arguments)), numbers_(std::move(numbers)) {}
  DeferredOp(const DeferredOp&) = delete;
  DeferredOp& operator=(const DeferredOp&) = delete;

  /// A tensor that is filled row by row has a chain of ops too long to destroy by recursion.
  ~DeferredOp() {
    Ops earlier;
    add_producers(earlier);
    arguments_.clear();
    while (!earlier.empty()) {
      const std::shared_ptr<DeferredOp> op = std::move(earlier.back());
      earlier.pop_back();
      if (op.use_count() > 1) continue;
      op->add_producers(earlier);
      op->arguments_.clear();
    }
  }

  /// Starts a new version of the tensor's storage, as the next result of `op`. If the op writes in
  /// place, `overwritten` is the version among its arguments that it starts from.
  static void add_result(const std::shared_ptr<DeferredOp>& op, const at::Tensor& tensor,
                         const std::shared_ptr<Deferred>& overwritten = nullptr) {
    const auto version = std::make_shared<Deferred>(tensor.storage());
    version->producer = op;
    op->results_.push_back({version, overwritten ? at::Tensor() : stand_in(tensor, nullptr)});
    op->overwritten_ = overwritten;
    hollow_out(tensor.storage(), version,
               "this tensor is not filled until init_empty_weights ends. To use its data pointer "
               "in a constructor, raise InitOptions::eager_bytes above its size, and that of the "
               "tensors that it is computed from");
  }

  /// Runs `last`, after the ops that it depends on.
  static void run_with_inputs(std::shared_ptr<DeferredOp> last) {
    const Unintercepted plain;
    const c10::InferenceMode ordinary(false);
    const c10::NoGradGuard no_grad;
    Ops waiting{std::move(last)};
    while (!waiting.empty()) {
      const std::size_t count = waiting.size();
      if (const std::shared_ptr<DeferredOp> op = waiting.back(); op && !op->has_run_) {
        op->add_producers(waiting);
        if (waiting.size() == count) op->run();
      }
      if (waiting.size() == count) waiting.pop_back();
    }
  }

 private:
  using Ops = std::vector<std::shared_ptr<DeferredOp>>;

  struct Result {
    std::weak_ptr<Deferred> version;
    /// The geometry that the constructor was given.
    at::Tensor layout;
  };

  template <class Visit>
  void for_each_input(const Visit& visit) const {
    for (const auto& argument : arguments_) {
      for_each_tensor(argument, [&](const at::Tensor& tensor) {
        if (auto* input = backing_as<Deferred>(tensor)) visit(*input);
      });
    }
  }

  void add_producers(Ops& ops) const {
    for_each_input([&](const Deferred& input) {
      if (input.producer) ops.push_back(input.producer);
    });
  }

  /// The memory that an op in place writes. It is a copy if another op still needs the old version.
  [[nodiscard]] c10::Storage memory_to_overwrite() const {
    const std::shared_ptr<Deferred> old = overwritten_.lock();
    if (!old) return {};
    std::int64_t own_references = 1;
    for_each_input([&](const Deferred& input) { own_references += &input == old.get() ? 1 : 0; });
    return old.use_count() == own_references ? old->data_or_zeros() : old->copy_of_data();
  }

  void run() {
    const OpStateGuard state(settings_, numbers_);
    const c10::Storage written = memory_to_overwrite();
    Stack stack = arguments_;
    for (auto& argument : stack) {
      map_tensors(argument, [&](const at::Tensor& tensor) {
        const std::shared_ptr<Deferred> input = deferred_of(tensor);
        if (!input) return tensor;
        return view_like(tensor, input == overwritten_.lock() ? written : input->data_or_zeros());
      });
    }
    call_on_stack(op_, stack);
    for (std::size_t i = 0; i < results_.size(); ++i) {
      const std::shared_ptr<Deferred> version = results_[i].version.lock();
      if (!version) continue;
      version->data = written;
      if (!written) keep(stack[i].toTensor(), results_[i].layout, *version);
      version->producer = nullptr;
    }
    arguments_.clear();
    has_run_ = true;
  }

  /// Takes the result's own storage where that has the expected layout.
  static void keep(const at::Tensor& result, const at::Tensor& layout, Deferred& version) {
    if (same_view(result, layout) && result.storage().use_count() == 1 &&
        std::cmp_equal(result.storage().nbytes(), version.bytes)) {
      version.data = result.storage();
    } else {
      view_like(layout, version.data_or_zeros()).copy_(result);
    }
  }

  c10::OperatorHandle op_;
  Stack arguments_;
  ArithmeticSettings settings_;
  RandomNumbers numbers_;
  std::vector<Result> results_;
  std::weak_ptr<Deferred> overwritten_;
  bool has_run_ = false;
};

/// Gives a deferred storage its data, after which it is an ordinary one.
inline void compute(const c10::Storage& storage) {
  const std::shared_ptr<Deferred> version = deferred_of(view_of(storage, at::kByte, {0}));
  if (!version) return;
  DeferredOp::run_with_inputs(version->producer);
  const Unintercepted plain;
  // The constructor may change the storage now, and ops that have yet to run must not see that.
  const bool has_readers = version.use_count() > 2;
  move_data(has_readers ? version->copy_of_data() : version->data_or_zeros(), storage);
}

}  // namespace bigtorch::detail
