#pragma once

// The general case: an op borrows all its offloaded weights whole, and runs as it is.

#include <list>
#include <map>
#include <vector>

#include "bigtorch/detail/memory/loan.h"
#include "bigtorch/detail/ops/follow.h"
#include "bigtorch/detail/ops/gradient.h"

namespace bigtorch::detail {

/// Keeps the pools of a call's weights as they are, so that what a handler has found to fit still
/// fits when it borrows it.
class SteadyPools {
 public:
  explicit SteadyPools(const Call& call) {
    call.each([&](const at::Tensor& view) {
      const auto* weight = backing_as<Offloaded>(view);
      if (weight != nullptr && weight->pool->is_shared()) pools_.push_back(weight->member->pool);
    });
    // See Note [Order of waiting].
    std::ranges::sort(pools_);
    for (const auto& pool : pools_) holds_.push_back(pool->hold_steady());
  }

 private:
  c10::SmallVector<std::shared_ptr<Pool>, 2> pools_;
  c10::SmallVector<std::shared_lock<OpGate>, 2> holds_;
};

/// The values of each offloaded view that a call takes, for as long as this lives.
class LentValues {
 public:
  explicit LentValues(const Call& call) {
    // See Note [Order of waiting].
    std::map<std::pair<const Pool*, int>, c10::SmallVector<at::Tensor, 4>> groups;
    call.each([&](const at::Tensor& view) {
      if (!is_placeholder(view) || !values_.try_emplace(view.unsafeGetTensorImpl()).second) return;
      if (view.numel() > 0)
        return groups[{weight_of(view).pool, view.get_device()}].push_back(view);
      values_[view.unsafeGetTensorImpl()] = at::empty(view.sizes(), view.options());
    });
    for (const auto& [place, views] : groups) {
      c10::SmallVector<std::int64_t, 5> offsets{0};
      for (const at::Tensor& view : views)
        offsets.push_back(offsets.back() + Loan::bytes_to_decode(view));
      Loan& loan = loans_.emplace_back(views, offsets.back());
      for (std::size_t i = 0; i < views.size(); ++i)
        values_[views[i].unsafeGetTensorImpl()] =
            loan.values(views[i], loan.stored(views[i]), offsets[i]);
    }
  }

  [[nodiscard]] at::Tensor operator()(const at::Tensor& tensor) const {
    return is_placeholder(tensor) ? values_.at(tensor.unsafeGetTensorImpl()) : tensor;
  }

 private:
  std::list<Loan> loans_;
  std::map<const c10::TensorImpl*, at::Tensor> values_;
};

/// Runs the op on `device`, if that is given.
inline void run_whole(Call& call, const std::optional<c10::Device>& device) {
  const Unintercepted plain;
  const LentValues values(call);
  RevocableValues revocable;
  try {
    if (call.find(is_placeholder).defined()) {
      // See Note [Gradients].
      const bool may_be_saved = records_gradient(call);
      call.map([&](const at::Tensor& t) {
        return may_be_saved && is_placeholder(t) ? revocable.lend(t, values(t)) : values(t);
      });
    }
    if (device) move_inputs(call, *device);
    call.run();
    // Some ops return an input as it is, such as dropout outside training.
    const auto is_lent = [](const at::Tensor& t) { return backing_as<Lent>(t) != nullptr; };
    if (call.find(is_lent).defined())
      call.map([&](const at::Tensor& t) { return is_lent(t) ? t.clone() : t; });
  } catch (...) {
    // The stack must let go of the values before their loans end.
    call.finish({});
    throw;
  }
}

}  // namespace bigtorch::detail
