#pragma once

// The state outside its arguments that decides an op's result. A deferred op runs in the state in
// which it was called, whatever the constructor has changed since.

#include <ATen/Context.h>
#include <c10/core/DefaultDtype.h>

#include <cfenv>
#include <mutex>
#include <optional>
#include <string_view>
#include <unordered_map>

#include "bigtorch/detail/ops/op.h"

namespace bigtorch::detail {

/// Autocast is not among these, since its casts are made before an op is deferred.
struct ArithmeticSettings {
  caffe2::TypeMeta default_dtype = c10::get_default_dtype();
  at::Float32Precision cpu_products = precision(at::Float32Backend::MKLDNN);
  at::Float32Precision cuda_products = precision(at::Float32Backend::CUDA);
  /// The rounding mode, and whether denormal numbers are flushed to zero.
  std::fenv_t floating_point = [] {
    std::fenv_t environment{};
    std::fegetenv(&environment);
    return environment;
  }();

  /// Other threads read the settings of the process, so those are written only if they differ.
  void apply() const {
    if (c10::get_default_dtype() != default_dtype) c10::set_default_dtype(default_dtype);
    set_precision(at::Float32Backend::MKLDNN, cpu_products);
    set_precision(at::Float32Backend::CUDA, cuda_products);
    std::fesetenv(&floating_point);
  }

 private:
  [[nodiscard]] static at::Float32Precision precision(at::Float32Backend backend) {
    return at::globalContext().float32Precision(backend, at::Float32Op::MATMUL);
  }

  static void set_precision(at::Float32Backend backend, at::Float32Precision wanted) {
    if (precision(backend) != wanted)
      at::globalContext().setFloat32Precision(backend, at::Float32Op::MATMUL, wanted);
  }
};

/// The random numbers that are set aside for one deferred op: a generator's whole state, or a seed.
struct RandomNumbers {
  at::Generator generator{};
  at::Tensor state{};
  std::uint64_t seed = 0;

  /// Makes the generator give these numbers. Returns those that it would have given.
  RandomNumbers exchange() {
    if (!generator.defined()) return {};
    const std::lock_guard lock(generator.mutex());
    RandomNumbers before{generator, generator.get_state()};
    if (state.defined()) {
      generator.set_state(state);
    } else {
      generator.set_current_seed(seed);
    }
    return before;
  }
};

/// Sets random numbers aside without drawing them.
///
/// The first deferred op after the user seeds a generator takes the generator's state, and so gets
/// the values of an ordinary construction. The generator then gets a new seed, so that nothing
/// repeats those values. Later ops take the seeds that follow, which are cheaper to keep.
class RandomReserve {
 public:
  [[nodiscard]] RandomNumbers take(const Call& call, c10::Device device) {
    at::Generator generator = generator_of(call, device);
    if (!generator.defined()) return {};
    const std::lock_guard lock(generator.mutex());
    std::optional<Seeds>& seeds = seeds_[generator.unsafeGetGeneratorImpl()];
    if (seeds && seeds->first == generator.current_seed()) return {generator, {}, ++seeds->last};
    const at::Tensor state = generator.get_state();
    const std::uint64_t seed = std::hash<std::string_view>()(
        {static_cast<const char*>(state.const_data_ptr()), state.nbytes()});
    seeds = Seeds{seed, seed};
    generator.set_current_seed(seed);
    return {generator, state};
  }

 private:
  struct Seeds {
    std::uint64_t first;
    std::uint64_t last;
  };

  [[nodiscard]] static at::Generator generator_of(const Call& call, c10::Device device) {
    if (!call.traits().random) return {};
    const c10::IValue* given = call.argument("generator");
    if (given != nullptr && given->isGenerator() && given->toGenerator().defined())
      return given->toGenerator();
    try {
      return at::globalContext().defaultGenerator(device);
    } catch (const c10::Error&) {
      // A back end outside LibTorch need not have a generator of its own.
      return {};
    }
  }

  std::unordered_map<const c10::GeneratorImpl*, std::optional<Seeds>> seeds_;
};

/// Puts this thread in an op's state while it lives.
class OpStateGuard {
 public:
  OpStateGuard(const ArithmeticSettings& settings, RandomNumbers numbers)
      : numbers_(numbers.exchange()) {
    settings.apply();
  }

  ~OpStateGuard() {
    settings_.apply();
    numbers_.exchange();
  }

  OpStateGuard(const OpStateGuard&) = delete;
  OpStateGuard& operator=(const OpStateGuard&) = delete;

 private:
  ArithmeticSettings settings_;
  RandomNumbers numbers_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
};

}  // namespace bigtorch::detail
