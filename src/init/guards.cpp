#include "bigtorch/detail/init/guards.h"

#include "bigtorch/detail/init/session.h"

namespace bigtorch {
namespace detail {
namespace {

thread_local InitSession* current_session = nullptr;
thread_local bool skip_random_fills = false;

}  // namespace

void run_unmarked(Call& call) {
  if (skip_random_fills && is_random_fill(call)) return call.finish({call[0]});
  if (current_session != nullptr) return current_session->handle(call);
  call.run();
}

bool has_init_guard() { return current_session != nullptr || skip_random_fills; }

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
