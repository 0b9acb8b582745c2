#pragma once

// Tensors that have a shape and no data.

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "bigtorch/detail/core/geometry.h"
#include "bigtorch/detail/core/torch_internals.h"

namespace bigtorch {

class LazyTensor;

namespace detail {

using Dtypes = c10::SmallVector<at::ScalarType, 4>;

/// Stands behind a weight whose data is elsewhere or nowhere.
struct Hollow : Backing {
  std::string name;
  /// Where the data can be read, if anywhere.
  std::shared_ptr<const LazyTensor> source;
  /// The dtype that it is read as, then each cast since. Empty: just the tensor's own.
  Dtypes dtypes;

  [[nodiscard]] std::string label() const { return name.empty() ? "a tensor" : "'" + name + "'"; }

  /// Module::to casts each handle of a tie by itself. Sharing the result keeps the tie.
  template <class Make>
  [[nodiscard]] at::Tensor cast_once(const at::Tensor& whole, at::ScalarType dtype,
                                     const Make& make) {
    const std::lock_guard lock(mutex_);
    if (const auto known = casts_.find(dtype); known != casts_.end()) {
      if (auto storage = known->second.lock()) {
        at::Tensor result = view_of(c10::Storage(std::move(storage)), dtype, whole.sizes());
        mark(result);
        return result;
      }
    }
    at::Tensor result = make();
    casts_.insert_or_assign(dtype, result.storage().getWeakStorageImpl());
    return result;
  }

 private:
  std::mutex mutex_;
  std::map<at::ScalarType, WeakStorage> casts_;
};

/// Whether a tensor is all of its storage, in order, and not a view of part of it.
[[nodiscard]] inline bool is_whole(const at::Tensor& tensor) {
  return tensor.is_contiguous() && tensor.storage_offset() == 0 &&
         tensor.nbytes() == tensor.storage().nbytes();
}

/// Stands behind a meta tensor. Computing with it on real data throws, where LibTorch would return
/// garbage.
struct Empty : Hollow {
  [[nodiscard]] std::string refusal() const {
    return label() + (source ? " is on disk: call dispatch_model before using the model"
                             : " has no data yet: load a checkpoint before using the model");
  }
};

inline void make_empty(const c10::Storage& meta, std::string name,
                       std::shared_ptr<const LazyTensor> source = nullptr) {
  auto empty = std::make_shared<Empty>();
  empty->name = std::move(name);
  empty->source = std::move(source);
  hollow_out(meta, empty, empty->refusal());
}

[[nodiscard]] inline at::Tensor empty_tensor(at::IntArrayRef sizes, at::ScalarType dtype,
                                             std::string name,
                                             std::shared_ptr<const LazyTensor> source = nullptr) {
  const c10::Storage storage = make_storage(nullptr, byte_size(sizes, dtype), c10::kMeta, nullptr);
  make_empty(storage, std::move(name), std::move(source));
  at::Tensor result = view_of(storage, dtype, sizes);
  mark(result);
  return result;
}

}  // namespace detail
}  // namespace bigtorch
