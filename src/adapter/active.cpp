#include "adapter/active.h"

#include <algorithm>
#include <cmath>

#include "bigtorch/detail/core/followers.h"

namespace bigtorch {
namespace detail {

ActiveAdapters::ActiveAdapters(std::vector<AdapterInUse> uses) : uses_(std::move(uses)) {
  make_index();
}

const ActiveAdapters::Index& ActiveAdapters::make_index() {
  Index index;
  for (const AdapterInUse& use : uses_) {
    for (const AdapterTarget& target : use.adapter->targets) {
      const at::Tensor weight = lock(target.weight);
      if (!weight.defined()) {
        fail("the adapter is for '", target.name,
             "' of a model that no longer has that tensor. Load the adapter again");
      }
      Aliases aliases = aliases_of(weight);
      aliases.views.push_back(weight);
      for (const at::Tensor& view : aliases.views) {
        index.handles.emplace(view.unsafeGetTensorImpl(),
                              std::pair(weak_tensor(view), view.storage().getWeakStorageImpl()));
      }
      aliases.old_memory.push_back(weight);
      for (const at::Tensor& copy : aliases.old_memory) {
        index.places[copy.storage().unsafeGetStorageImpl()].push_back(TargetPlace{
            &use, &target, copy.storage().getWeakStorageImpl(), copy.scalar_type(),
            Shape(copy.sizes()), Shape(copy.strides()), copy.storage_offset(), byte_range(copy)});
      }
    }
  }
  const std::lock_guard guard(mutex_);
  index_ = &indexes_.emplace_back(std::move(index));
  return indexes_.back();
}

TargetPlaces ActiveAdapters::find(const at::Tensor& tensor) {
  TargetPlaces found;
  if (!tensor.has_storage()) return found;
  const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  const Index* index = index_;
  // A load or a cast has given the weight other memory since the guard began.
  if (const auto handle = index->handles.find(tensor.unsafeGetTensorImpl());
      handle != index->handles.end() && handle->second.second._unsafe_get_target() != storage) {
    index = &make_index();
  }
  const auto places = index->places.find(storage);
  if (places == index->places.end()) return found;
  const auto [begin, end] = byte_range(tensor);
  for (const TargetPlace& place : places->second) {
    if (std::max(begin, place.bytes.first) < std::min(end, place.bytes.second))
      found.push_back(&place);
  }
  return found;
}

}  // namespace detail

struct AdapterGuard::Scope {
  explicit Scope(std::vector<detail::AdapterInUse> uses)
      : context(std::make_shared<detail::ActiveAdapters>(std::move(uses))) {}

  detail::OpContextGuard context;
  detail::ThreadInterception interception{true};
};

AdapterGuard::AdapterGuard(const Adapter& adapter, double strength) {
  if (!std::isfinite(strength))
    detail::fail("an adapter's strength must be finite, not ", strength);
  std::vector<detail::AdapterInUse> uses;
  if (const detail::ActiveAdapters* outer = detail::ActiveAdapters::current()) uses = outer->uses();
  std::erase_if(uses, [&](const detail::AdapterInUse& use) {
    return std::ranges::any_of(use.adapter->targets, [&](const detail::AdapterTarget& target) {
      return adapter.state()->model.contains(target.weight._unsafe_get_target());
    });
  });
  if (strength != 0) uses.push_back({adapter.state(), strength});
  scope_ = std::make_unique<Scope>(std::move(uses));
}

AdapterGuard::~AdapterGuard() = default;

}  // namespace bigtorch
