#pragma once

// Tensors that have a shape and no data. docs/architecture.md has a table of a tensor's states.

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "bigtorch/detail/core/torch_internals.h"
#include "bigtorch/detail/weight/cast_codec.h"

namespace bigtorch::detail {

/// Stands behind a weight whose data is elsewhere or nowhere. It is either Empty or Offloaded.
struct Hollow : Backing {
  std::string name;
  /// Its values, in the order in which memory would hold them. Null if it has none.
  StoredPtr stored;
  /// Those of the model's tensor. Only set with `stored`.
  Shape sizes;
  Shape strides;
  /// The dtype that ops see, if the compute_dtype option applies to this weight.
  std::optional<at::ScalarType> compute_dtype;

  [[nodiscard]] std::string label() const { return name.empty() ? "a tensor" : "'" + name + "'"; }

  /// Whether a view's elements are the weight's values, and not their bits under another dtype,
  /// their conjugates or their negatives.
  [[nodiscard]] bool shows_values(const at::Tensor& view) const {
    return !view.is_conj() && !view.is_neg() &&
           (!stored || view.scalar_type() == compute_dtype.value_or(stored->dtype));
  }

  /// The message for whoever asks for its data.
  [[nodiscard]] virtual std::string refusal() const = 0;

  /// A view of this weight in another dtype, for which nothing is read. Module::to casts each
  /// handle of a tie by itself, so casts to one dtype share a storage, which keeps the tie.
  [[nodiscard]] at::Tensor cast_lazily(const at::Tensor& view, at::ScalarType dtype);

 protected:
  /// The same kind of backing, for the weight cast to `dtype`.
  [[nodiscard]] virtual std::shared_ptr<Hollow> cast(at::ScalarType dtype) const = 0;

  void describe_cast(Hollow& result, at::ScalarType dtype) const {
    result.name = name;
    result.sizes = sizes;
    result.strides = strides;
    if (!stored) return;
    const StoredWeight seen = cast_at_use(*stored, compute_dtype.value_or(stored->dtype), name);
    result.stored = std::make_shared<StoredWeight>(cast_at_use(seen, dtype, name));
  }

 private:
  std::mutex mutex_;
  std::map<at::ScalarType, WeakStorage> casts_;
};

[[nodiscard]] inline c10::Storage hollow_storage(const std::shared_ptr<Hollow>& hollow,
                                                 std::int64_t bytes, c10::Device device) {
  c10::Storage storage = make_storage(nullptr, bytes, device, nullptr);
  hollow_out(storage, hollow, hollow->refusal());
  return storage;
}

/// A view_of whose ops are intercepted.
[[nodiscard]] inline at::Tensor marked_view(const c10::Storage& storage, at::ScalarType dtype,
                                            at::IntArrayRef sizes, at::IntArrayRef strides = {},
                                            std::int64_t offset = 0) {
  at::Tensor view = view_of(storage, dtype, sizes, strides, offset);
  mark(view);
  return view;
}

inline at::Tensor Hollow::cast_lazily(const at::Tensor& view, at::ScalarType dtype) {
  const std::lock_guard lock(mutex_);
  const auto known = casts_.find(dtype);
  c10::Storage storage = known == casts_.end() ? c10::Storage() : known->second.lock();
  if (!storage) {
    const auto elements = static_cast<std::int64_t>(view.storage().nbytes() / view.itemsize());
    storage = hollow_storage(cast(dtype), elements * dtype_byte_size(dtype), view.device());
    casts_.insert_or_assign(dtype, storage.getWeakStorageImpl());
  }
  return marked_view(storage, dtype, view.sizes(), view.strides(), view.storage_offset());
}

/// Stands behind a meta tensor. Computing with it on real data throws, where LibTorch would return
/// garbage.
struct Empty : Hollow {
  [[nodiscard]] std::string refusal() const override {
    return label() + (stored ? " is on disk: call dispatch_model before using the model"
                             : " has no data yet: load a checkpoint before using the model");
  }

 private:
  [[nodiscard]] std::shared_ptr<Hollow> cast(at::ScalarType dtype) const override {
    auto result = std::make_shared<Empty>();
    describe_cast(*result, dtype);
    return result;
  }
};

inline void make_empty(const c10::Storage& meta, std::string name) {
  auto empty = std::make_shared<Empty>();
  empty->name = std::move(name);
  hollow_out(meta, empty, empty->refusal());
}

/// `strides` are dense in some order. None means contiguous.
[[nodiscard]] inline at::Tensor empty_tensor(at::IntArrayRef sizes, at::ScalarType dtype,
                                             std::string name, at::IntArrayRef strides = {}) {
  const c10::Storage storage = make_storage(nullptr, byte_size(sizes, dtype), c10::kMeta, nullptr);
  make_empty(storage, std::move(name));
  return marked_view(storage, dtype, sizes, strides);
}

/// Whether Hollow::cast_lazily gives what `to(dtype)` would, and that is not the tensor itself.
[[nodiscard]] inline bool can_cast_lazily(const at::Tensor& tensor, at::ScalarType dtype) {
  const auto* hollow = backing_as<Hollow>(tensor);
  return hollow != nullptr && dtype != tensor.scalar_type() && hollow->shows_values(tensor);
}

/// `tensor.to(dtype)`, which stays without data if the tensor has none.
[[nodiscard]] inline at::Tensor cast_weight(const at::Tensor& tensor, at::ScalarType dtype) {
  return can_cast_lazily(tensor, dtype) ? backing_as<Hollow>(tensor)->cast_lazily(tensor, dtype)
                                        : tensor.detach().to(dtype);
}

}  // namespace bigtorch::detail
