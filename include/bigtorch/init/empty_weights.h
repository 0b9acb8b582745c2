#pragma once

#include <concepts>
#include <exception>
#include <memory>

#include "bigtorch/detail/core/api.h"
#include "bigtorch/module/tree.h"
#include "bigtorch/plan/budget.h"

namespace bigtorch {
namespace detail {
class InitSession;
}

/// Options for init_empty_weights and init_on_device.
struct InitOptions {
  /// Whether buffers go to the device too. Otherwise they are built as their constructors say.
  bool include_buffers = false;
  /// Tensors up to this size are computed at once, unless they come from larger ones, so a
  /// constructor may use their data pointers.
  ByteSize eager_bytes = 64 * 1024;
};

/// Modules built on this thread while the guard lives get their parameters on one device *when it
/// ends*. It treats a tensor as a parameter if it requires a gradient. To build frozen parameters,
/// pass a function to init_on_device or init_empty_weights instead. Guards nest.
class InitGuard {
 public:
  /// Does what init_on_device does.
  BIGTORCH_API InitGuard(Placement device, const InitOptions& options);
  /// Computes the deferred buffers and members, which can throw, unless an exception is already in
  /// flight.
  BIGTORCH_API ~InitGuard() noexcept(false);
  InitGuard(const InitGuard&) = delete;
  InitGuard& operator=(const InitGuard&) = delete;

  /// Ends the guard now, taking the parameters from the model's registry.
  BIGTORCH_API void finish(ModuleRef model);

 private:
  std::unique_ptr<detail::InitSession> leave();

  std::unique_ptr<detail::InitSession> session_;
  detail::InitSession* outer_;
  bool was_intercepting_;
  int exceptions_ = std::uncaught_exceptions();
};

/// Returns an InitGuard, under which modules get their parameters on `device`.
[[nodiscard]] inline InitGuard init_on_device(Placement device, const InitOptions& options = {}) {
  return {device, options};
}

/// Calls `make`, which returns a module or a holder of or pointer to one. Its parameters are on
/// `device`.
template <std::invocable Make>
[[nodiscard]] auto init_on_device(Placement device, Make&& make, const InitOptions& options = {}) {
  InitGuard guard(device, options);
  auto model = std::forward<Make>(make)();
  guard.finish(model);
  return model;
}

/// Returns an InitGuard, under which modules get parameters that take no memory.
[[nodiscard]] inline InitGuard init_empty_weights(const InitOptions& options = {}) {
  return {c10::kMeta, options};
}

/// Builds a model whose parameters take no memory. Buffers, other members and ties are as the
/// constructor made them, except that seeded random values differ from an ordinary construction.
template <std::invocable Make>
[[nodiscard]] auto init_empty_weights(Make&& make, const InitOptions& options = {}) {
  return init_on_device(c10::kMeta, std::forward<Make>(make), options);
}

/// While it lives, this thread's modules allocate as usual and skip their random fills. The
/// innermost guard decides.
class BIGTORCH_API EmptyInit {
 public:
  /// With `enabled` false, the random fills run again within an outer guard.
  explicit EmptyInit(bool enabled = true);
  ~EmptyInit();
  EmptyInit(const EmptyInit&) = delete;
  EmptyInit& operator=(const EmptyInit&) = delete;

 private:
  bool was_enabled_;
  bool was_intercepting_;
};

}  // namespace bigtorch
