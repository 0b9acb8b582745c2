// The state that must exist once per process or per thread, and the routing of intercepted ops. See
// Note [Interception]. The process-wide state is never destroyed, since tensors may outlive it.

#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "bigtorch/detail/init/session.h"
#include "bigtorch/detail/ops/intercept.h"

namespace bigtorch {
namespace detail {
namespace {

thread_local InitSession* current_session = nullptr;
thread_local bool skip_random_fills = false;

const OpTraits& traits_of(const c10::OperatorHandle& op) {
  struct Known {
    std::shared_mutex mutex;
    std::unordered_map<c10::OperatorName, OpTraits> traits;
  };
  static Known& known = *new Known;
  {
    const std::shared_lock lock(known.mutex);
    if (const auto found = known.traits.find(op.operator_name()); found != known.traits.end())
      return found->second;
  }
  const std::lock_guard lock(known.mutex);
  return known.traits.try_emplace(op.operator_name(), op).first->second;
}

struct Origins {
  std::mutex mutex;
  /// The weak pointer keeps each address from being used again.
  std::unordered_map<const c10::TensorImpl*, std::pair<WeakTensor, Origin>> of;
  std::size_t sweep_at = 0;
};

Origins& origins() {
  static Origins& origins = *new Origins;
  return origins;
}

}  // namespace

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  Call call(op, traits_of(op), keys, *stack);
  if (call.find(is_marked).defined()) return run_marked(call);
  if (skip_random_fills && is_random_fill(call)) return call.finish({call[0]});
  if (current_session != nullptr) return current_session->handle(call);
  call.run();
}

void set_origin(const at::Tensor& tensor, Origin origin) {
  Origins& all = origins();
  const std::lock_guard lock(all.mutex);
  if (all.of.size() >= all.sweep_at) {
    std::erase_if(all.of, [](const auto& entry) { return entry.second.first.expired(); });
    all.sweep_at = 2 * all.of.size() + 64;
  }
  all.of.insert_or_assign(tensor.unsafeGetTensorImpl(), std::pair(weak_tensor(tensor), origin));
}

Origin origin_of(const at::Tensor& tensor) {
  Origins& all = origins();
  const std::lock_guard lock(all.mutex);
  const auto found = all.of.find(tensor.unsafeGetTensorImpl());
  return found == all.of.end() ? Origin::kUnknown : found->second.second;
}

void require_no_init_guard() {
  if (current_session != nullptr)
    fail("end the init_empty_weights scope before loading or dispatching");
}

}  // namespace detail

InitGuard::InitGuard(Placement device, const InitOptions& options)
    : session_(std::make_unique<detail::InitSession>(device, options, detail::current_session)),
      outer_(std::exchange(detail::current_session, session_.get())),
      was_intercepting_(detail::intercept_thread(true)) {}

InitGuard::~InitGuard() noexcept(false) {
  if (!session_) return;
  const auto session = leave();
  if (std::uncaught_exceptions() == exceptions_) session->finish(nullptr);
}

void InitGuard::finish(ModuleRef model) {
  if (!session_) detail::fail("this init guard has already ended");
  const auto session = leave();
  const ModuleTree tree(model);
  session->finish(&tree);
}

std::unique_ptr<detail::InitSession> InitGuard::leave() {
  detail::current_session = outer_;
  detail::intercept_thread(was_intercepting_);
  return std::move(session_);
}

EmptyInit::EmptyInit(bool enabled)
    : was_enabled_(std::exchange(detail::skip_random_fills, enabled)),
      was_intercepting_(detail::intercept_thread(true)) {}

EmptyInit::~EmptyInit() {
  detail::skip_random_fills = was_enabled_;
  detail::intercept_thread(was_intercepting_);
}

}  // namespace bigtorch
