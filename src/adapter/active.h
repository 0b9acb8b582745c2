#pragma once

// Note [Adapters]
// A resident weight is an ordinary tensor, and so is a view of it, whenever that was taken. Nothing
// on them could tell an op about an adapter. So use_adapter has all of its thread's ops
// intercepted, and each op's tensors are looked up by their storage. The model is not changed at
// all, which is why other threads get its exact results at its full speed.

#include <c10/util/flat_hash_map.h>

#include <atomic>
#include <list>
#include <mutex>
#include <vector>

#include "adapter/state.h"
#include "bigtorch/detail/core/op_context.h"

namespace bigtorch::detail {

struct AdapterInUse {
  std::shared_ptr<const AdapterState> adapter;
  double strength = 1;
};

/// Where a target's weight lies in a storage.
struct TargetPlace {
  const AdapterInUse* use;
  const AdapterTarget* target;
  /// This keeps the storage's address from being used again.
  WeakStorage storage;
  at::ScalarType dtype;
  Shape sizes;
  Shape strides;
  std::int64_t offset;
  std::pair<std::int64_t, std::int64_t> bytes;
};

using TargetPlaces = c10::SmallVector<const TargetPlace*, 4>;

/// The adapters of one thread. The threads that work for it share them.
class ActiveAdapters : public OpContext {
 public:
  explicit ActiveAdapters(std::vector<AdapterInUse> uses);

  /// Null if this thread has none.
  [[nodiscard]] static ActiveAdapters* current() {
    return static_cast<ActiveAdapters*>(op_context());
  }

  [[nodiscard]] const std::vector<AdapterInUse>& uses() const { return uses_; }

  /// The targets whose memory the tensor touches.
  [[nodiscard]] TargetPlaces find(const at::Tensor& tensor);

 private:
  /// Each tensor of each op is looked up here, when the weights have just emptied the caches. In
  /// flat maps that takes one read of memory.
  struct Index {
    ska::flat_hash_map<const c10::StorageImpl*, std::vector<TargetPlace>> places;
    /// The storage that each weight, and each view that follows one, had when this was made.
    ska::flat_hash_map<const c10::TensorImpl*, std::pair<WeakTensor, WeakStorage>> handles;
  };

  /// Notes where the weights are now.
  const Index& make_index();

  const std::vector<AdapterInUse> uses_;
  std::atomic<const Index*> index_ = nullptr;
  std::mutex mutex_;
  /// Another thread may still be reading an earlier one.
  std::list<Index> indexes_;
};

/// Sets whether all of this thread's ops are intercepted, while it lives.
class ThreadInterception {
 public:
  explicit ThreadInterception(bool enabled) : before_(intercept_thread(enabled)) {}
  ~ThreadInterception() { intercept_thread(before_); }
  ThreadInterception(const ThreadInterception&) = delete;
  ThreadInterception& operator=(const ThreadInterception&) = delete;

 private:
  bool before_;
};

}  // namespace bigtorch::detail
