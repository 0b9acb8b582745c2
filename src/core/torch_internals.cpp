#include "bigtorch/detail/core/torch_internals.h"

#include <c10/core/InferenceMode.h>
#include <c10/core/impl/COW.h>
#include <dlfcn.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/library.h>
#include <torch/nn/module.h>
#include <unwind.h>

#include <array>

#include "bigtorch/detail/core/geometry.h"
#include "bigtorch/detail/core/invariant.h"
#include "bigtorch/detail/core/op_context.h"
#include "core/op_kernels.h"

namespace bigtorch::detail {
namespace {

// Free in C++ and under Python, above autograd, and no composite op is decomposed before it.
constexpr c10::DispatchKey kKey = c10::DispatchKey::DeferredInit;

// An explicit instantiation may name a private member, which is the one portable way to reach it.
template <class Tag, auto kMember>
struct Expose {
  friend constexpr auto member(Tag /*unused*/) { return kMember; }
};

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wpragmas"
#pragma GCC diagnostic ignored "-Wunknown-warning-option"
#pragma GCC diagnostic ignored "-Wnon-template-friend"
template <int kId>
struct Field {
  friend constexpr auto member(Field);
};
#pragma GCC diagnostic pop

using KeySetField = Field<0>;
using RefusesField = Field<1>;
using ParametersField = Field<2>;
using BuffersField = Field<3>;
using ChildrenField = Field<4>;
using ExecutorsField = Field<5>;
using ExecutorModeField = Field<6>;

template struct Expose<KeySetField, &c10::TensorImpl::key_set_>;
template struct Expose<RefusesField, &c10::StorageImpl::throw_on_immutable_data_ptr_>;
template struct Expose<ParametersField, &torch::nn::Module::parameters_>;
template struct Expose<BuffersField, &torch::nn::Module::buffers_>;
template struct Expose<ChildrenField, &torch::nn::Module::children_>;
template struct Expose<ExecutorsField, &torch::jit::GraphFunction::executors_>;
template struct Expose<ExecutorModeField, &torch::jit::GraphFunction::executor_execution_mode_>;

void release_backing(void* context) { delete static_cast<std::shared_ptr<Backing>*>(context); }

c10::DataPtr data_ptr_for(void* data, c10::Device device, std::shared_ptr<Backing> backing) {
  if (!backing) return {data, device};
  return {data, new std::shared_ptr<Backing>(std::move(backing)), &release_backing, device};
}

/// Its registrations are never undone, since tensors may outlive any static. Keep it in a volatile
/// pointer, or the compiler drops the pointer and a leak checker reports it.
torch::Library* new_library(const char* name) {
  return new torch::Library(torch::Library::IMPL, name, kKey, __FILE__, __LINE__);
}

/// Whether one of these functions is on this thread's call stack.
bool is_called_from(c10::ArrayRef<void*> functions) {
  struct Search {
    c10::ArrayRef<void*> functions;
    bool found = false;
  } search{functions};
  const auto visit = [](_Unwind_Context* frame, void* context) {
    Search& state = *static_cast<Search*>(context);
    state.found =
        std::any_of(state.functions.begin(), state.functions.end(), [&](const void* function) {
          return function != nullptr &&
                 reinterpret_cast<_Unwind_Ptr>(function) == _Unwind_GetRegionStart(frame);
        });
    return state.found ? _URC_NORMAL_STOP : _URC_NO_REASON;
  };
  _Unwind_Backtrace(visit, &search);
  return search.found;
}

}  // namespace

const std::shared_ptr<Backing>* backing_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.has_storage()) return nullptr;
  const c10::DataPtr& data = tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  return data.cast_context<std::shared_ptr<Backing>>(&release_backing);
}

c10::Storage make_storage(void* data, std::int64_t bytes, c10::Device device,
                          std::shared_ptr<Backing> backing) {
  return {c10::Storage::use_byte_size_t(), static_cast<std::size_t>(bytes),
          data_ptr_for(data, device, std::move(backing))};
}

void hollow_out(const c10::Storage& storage, std::shared_ptr<Backing> backing,
                std::string refusal) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  impl.set_data_ptr_noswap(data_ptr_for(nullptr, impl.device(), std::move(backing)));
  impl.release_data_and_set_meta_custom_data_ptr_error_msg_(std::move(refusal));
}

bool has_data(const c10::Storage& storage) {
  return !(*storage.unsafeGetStorageImpl().*member(RefusesField{}));
}

// A copy-on-write storage becomes an ordinary one when its pointer is asked for. It makes no copy
// then, since the other half of the pair is gone.
void watch_pointer(const c10::Storage& storage) {
  (void)c10::impl::cow::lazy_clone_storage(*storage.unsafeGetStorageImpl());
}

void stop_watching_pointer(const c10::Storage& storage) {
  if (is_pointer_unused(storage)) (void)storage.mutable_data();
}

bool is_pointer_unused(const c10::Storage& storage) {
  return c10::impl::cow::is_cow_data_ptr(
      storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks());
}

void move_data(const c10::Storage& from, const c10::Storage& to) {
  c10::StorageImpl& source = *from.unsafeGetStorageImpl();
  c10::StorageImpl& target = *to.unsafeGetStorageImpl();
  target.*member(RefusesField{}) = false;
  target.set_allocator(source.allocator());
  target.set_resizable(source.resizable());
  target.set_data_ptr_noswap(source.set_data_ptr(c10::DataPtr(nullptr, source.device())));
}

at::Tensor view_of(const c10::Storage& storage, at::ScalarType dtype, at::IntArrayRef sizes,
                   at::IntArrayRef strides, std::int64_t offset) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, at::kStrided, storage.device()));
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), keys,
                                                         c10::scalarTypeToTypeMeta(dtype));
  const Shape dense = strides.empty() ? dense_strides(sizes) : Shape();
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides.empty() ? dense : strides,
                                                      offset);
  const std::int64_t span = extent(sizes, tensor.strides());
  const bool has_data =
      storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get() != nullptr;
  check_invariant(!has_data || span == 0 ||
                      (offset >= 0 && (offset + span) * tensor.itemsize() <= storage.nbytes()),
                  "a tensor lies within its buffer");
  return tensor;
}

at::Tensor view_like(const at::Tensor& like, const c10::Storage& storage, std::int64_t skipped) {
  at::Tensor view = view_of(storage, like.scalar_type(), like.sizes(), like.strides(),
                            like.storage_offset() - skipped / like.element_size());
  view._set_conj(like.is_conj());
  view._set_neg(like.is_neg());
  return view;
}

void swap_in(const at::Tensor& target, const at::Tensor& value) {
  // Being an inference tensor goes with having no version counter, so the target stays what it is.
  const c10::InferenceMode as_target(target.is_inference());
  const at::Tensor source = view_like(value, value.storage());
  if (is_marked(value)) mark(source);
  const bool requires_grad =
      target.requires_grad() && (value.is_floating_point() || value.is_complex());
  c10::TensorImpl& impl = *target.unsafeGetTensorImpl();
  // Drops the gradient, its accumulator, and a view's base.
  impl.set_autograd_meta(nullptr);
  impl.shallow_copy_from(source.getIntrusivePtr());
  if (!target.is_inference()) impl.bump_version();
  if (requires_grad) impl.set_requires_grad(true);
}

void pass_gradient_to(const at::Tensor& base, const at::Tensor& view) {
  if (base.is_inference() || view.is_inference()) return;
  c10::TensorImpl& impl = *view.unsafeGetTensorImpl();
  impl.set_autograd_meta(std::make_unique<torch::autograd::DifferentiableViewMeta>(
      &impl, torch::autograd::ViewInfo(base, nullptr, nullptr), std::nullopt,
      /*shared_view_info=*/false));
  // Autograd derives a view's gradient function when it finds that the version has changed.
  impl.bump_version();
}

bool is_wrapped_number(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

WeakTensor weak_tensor(const at::Tensor& tensor) { return WeakTensor(tensor.getIntrusivePtr()); }

at::Tensor lock(const WeakTensor& tensor) { return at::Tensor(tensor.lock()); }

void register_fallback(torch::CppFunction fallback) {
  static torch::Library* const volatile library = new_library("_");
  library->fallback(std::move(fallback));
}

void register_kernel(const c10::OperatorName& op, torch::CppFunction kernel) {
  static torch::Library* const volatile library = new_library("aten");
  library->impl(c10::toString(op).c_str(), std::move(kernel));
}

void mark(const at::Tensor& tensor) {
  c10::DispatchKeySet& keys = *tensor.unsafeGetTensorImpl().*member(KeySetField{});
  keys = keys.add(kKey);
}

bool is_marked(const at::Tensor& tensor) { return tensor.key_set().has(kKey); }

bool is_thread_intercepted() { return c10::impl::tls_is_dispatch_key_included(kKey); }

bool intercept_thread(bool enabled) {
  const bool before = is_thread_intercepted();
  c10::impl::tls_set_dispatch_key_included(kKey, enabled);
  return before;
}

void pass_down(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) {
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), &stack);
}

Unintercepted::Unintercepted() : guard_(kKey) {}

// LibTorch 2.11 has a fixed list of slots. Only its own tests use this one.
OpContext* op_context() {
  return dynamic_cast<OpContext*>(c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::TEST_INFO_2));
}

OpContextGuard::OpContextGuard(std::shared_ptr<OpContext> context)
    : guard_(c10::DebugInfoKind::TEST_INFO_2,
             context ? std::shared_ptr<c10::DebugInfoBase>(std::move(context))
                     : std::make_shared<c10::DebugInfoBase>()) {}

bool is_inside_gradient_formula() {
  const auto node = torch::autograd::get_current_node();
  if (!node) return false;
  // These classes wrap the application's functions, in C++ and in Python.
  const torch::autograd::Node& running = *node;
  const std::string_view type = typeid(running).name();
  return !type.starts_with("N5torch8autograd7CppNodeI") && type != "N5torch8autograd6PyNodeE";
}

// Module::to calls the same op, with the same arguments, as a `forward` that casts a weight. Only
// the call stack tells them apart. Were a release to rename these functions, Module::to would throw
// at the first offloaded weight, and a test would fail.
bool is_inside_module_to() {
  static const std::array functions{
      ::dlsym(RTLD_DEFAULT, "_ZN5torch2nn6Module2toEN3c1010ScalarTypeEb"),
      ::dlsym(RTLD_DEFAULT, "_ZN5torch2nn6Module2toEN3c106DeviceENS2_10ScalarTypeEb"),
      ::dlsym(RTLD_DEFAULT, "_ZN5torch3jit6Module2toEN3c1010ScalarTypeEb"),
      ::dlsym(RTLD_DEFAULT, "_ZN5torch3jit6Module2toEN3c106DeviceENS2_10ScalarTypeEb")};
  return is_called_from(functions);
}

// The same holds for this `clone`.
bool is_inside_deepcopy() {
  static const std::array functions{
      ::dlsym(RTLD_DEFAULT,
              "_ZNK3c106IValue8deepcopyERSt13unordered_mapIS0_S0_NS0_18HashIdentityIValueENS0_"
              "19CompIdentityIValuesESaISt4pairIKS0_S0_EEESt8optionalINS_6DeviceEE")};
  return is_called_from(functions);
}

Registry registry_of(torch::nn::Module& module) {
  return {module.*member(ParametersField{}), module.*member(BuffersField{}),
          module.*member(ChildrenField{})};
}

void turn_off_fusion(const torch::jit::Module& module) {
  constexpr auto kSimple = torch::jit::ExecutorExecutionMode::SIMPLE;
  for (const torch::jit::Module& part : module.modules()) {
    for (torch::jit::Function* method : part.type()->methods()) {
      torch::jit::GraphFunction* function = torch::jit::tryToGraphFunction(*method);
      if (function == nullptr || function->*member(ExecutorModeField{}) == kSimple) continue;
      function->_set_initial_executor_execution_mode(kSimple);
      // The module may have run already, and then its executors hold fused graphs.
      for (auto& executor : function->*member(ExecutorsField{})) executor.reset();
    }
  }
}

}  // namespace bigtorch::detail
