#pragma once

// All that bigtorch needs from beneath LibTorch's public interface. src/core/torch_internals.cpp is
// the one file to revisit when a LibTorch release changes them.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>
#include <string>

#include "bigtorch/detail/core/api.h"

namespace torch {
template <typename Key, typename Value>
class OrderedDict;
class CppFunction;
namespace nn {
class Module;
}
namespace jit {
struct Module;
}
}  // namespace torch

namespace bigtorch::detail {

/// What stands behind a storage that the library made. Views of a tensor share it.
struct Backing {
  Backing() = default;
  Backing(const Backing&) = delete;
  Backing& operator=(const Backing&) = delete;
  virtual ~Backing() = default;
};

/// Null for a storage that the library did not make.
[[nodiscard]] BIGTORCH_API const std::shared_ptr<Backing>* backing_of(const at::Tensor& tensor);

template <class T>
[[nodiscard]] T* backing_as(const at::Tensor& tensor) {
  const auto* backing = backing_of(tensor);
  return backing == nullptr ? nullptr : dynamic_cast<T*>(backing->get());
}

[[nodiscard]] BIGTORCH_API c10::Storage make_storage(void* data, std::int64_t bytes,
                                                     c10::Device device,
                                                     std::shared_ptr<Backing> backing);

/// Frees the storage's data. From now on, asking for its pointer throws `refusal`.
BIGTORCH_API void hollow_out(const c10::Storage& storage, std::shared_ptr<Backing> backing,
                             std::string refusal);

/// False once hollow_out has been called on the storage.
[[nodiscard]] BIGTORCH_API bool has_data(const c10::Storage& storage);

/// Between these two calls, is_pointer_unused says that nothing has asked the storage for a pointer
/// that can write. At other times it is false. The data stays where it is.
void watch_pointer(const c10::Storage& storage);
void stop_watching_pointer(const c10::Storage& storage);
[[nodiscard]] bool is_pointer_unused(const c10::Storage& storage);

/// Moves the data of `from` into `to`, which is ordinary afterwards.
void move_data(const c10::Storage& from, const c10::Storage& to);

/// A tensor over `storage`. `offset` counts elements; no strides means contiguous.
[[nodiscard]] BIGTORCH_API at::Tensor view_of(const c10::Storage& storage, at::ScalarType dtype,
                                              at::IntArrayRef sizes, at::IntArrayRef strides = {},
                                              std::int64_t offset = 0);

/// The same geometry and dtype as `like`, over another storage that starts `skipped` bytes later.
[[nodiscard]] BIGTORCH_API at::Tensor view_like(const at::Tensor& like, const c10::Storage& storage,
                                                std::int64_t skipped = 0);

/// Makes every handle of `target` show `value`'s data, on any device, marked if `value` is. Drops
/// its gradient and keeps `requires_grad` where the new dtype allows it.
BIGTORCH_API void swap_in(const at::Tensor& target, const at::Tensor& value);

/// Tells autograd that `view`, which shares the storage of `base`, is a view of it.
void pass_gradient_to(const at::Tensor& base, const at::Tensor& view);

/// A scalar that the dispatcher dressed as a tensor.
[[nodiscard]] BIGTORCH_API bool is_wrapped_number(const at::Tensor& tensor);

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

[[nodiscard]] WeakTensor weak_tensor(const at::Tensor& tensor);
/// Undefined once the last handle is gone.
[[nodiscard]] at::Tensor lock(const WeakTensor& tensor);

// Note [Interception]
// C++ modules have no hooks, so the dispatcher stands in. One boxed fallback sits on one dispatch
// key, above autograd. It sees each op that takes a *marked* tensor, and each op of a thread that
// has asked for all of them. src/ops/intercept.cpp routes them.

using Stack = torch::jit::Stack;

/// Installs the fallback for the life of the process.
void register_fallback(torch::CppFunction fallback);

BIGTORCH_API void mark(const at::Tensor& tensor);
[[nodiscard]] BIGTORCH_API bool is_marked(const at::Tensor& tensor);

/// Sets whether this thread's ops are all intercepted. Returns the previous setting.
bool intercept_thread(bool enabled);

/// Runs the op, while the ops that it calls are still intercepted.
void pass_down(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack);

/// Nothing on this thread is intercepted while it lives.
class BIGTORCH_API Unintercepted {
 public:
  Unintercepted();

 private:
  c10::impl::ExcludeDispatchKeyGuard guard_;
};

/// Whether this thread is within `to` of a torch::nn::Module or a torch::jit::Module.
[[nodiscard]] bool is_inside_module_to();

/// A module's own registries, which its public accessors would copy.
struct Registry {
  torch::OrderedDict<std::string, at::Tensor>& parameters;
  torch::OrderedDict<std::string, at::Tensor>& buffers;
  torch::OrderedDict<std::string, std::shared_ptr<torch::nn::Module>>& children;
};

[[nodiscard]] Registry registry_of(torch::nn::Module& module);

/// Makes the methods of a module and its submodules run op by op from now on. Other instances of
/// their classes share those methods.
void turn_off_fusion(const torch::jit::Module& module);

/// Whether the calling op is the `clone` in IValue::deepcopy, by which TorchScript copies a module.
/// That goes on to ask for the original's data pointer, unless the copy shares its storage.
[[nodiscard]] bool is_inside_deepcopy();

}  // namespace bigtorch::detail
