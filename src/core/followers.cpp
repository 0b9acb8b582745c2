#include "bigtorch/detail/core/followers.h"

#include <ATen/ops/empty.h>

#include "bigtorch/detail/core/geometry.h"
#include "bigtorch/detail/core/weak_map.h"
#include "bigtorch/error.h"

namespace bigtorch::detail {
namespace {

struct View {
  WeakTensor tensor;
  /// Where we last put it. If the user has moved it since, it is no longer ours to update.
  WeakStorage storage;
  /// The geometry of the view and of its base, as they were in one storage.
  at::Tensor layout;
  at::Tensor base_layout;
};

struct OldMemory {
  WeakStorage storage;
  /// Where the tensor lay in the storage.
  at::Tensor layout;
  bool is_stale = false;
};

struct Followers {
  std::vector<View> views;
  std::vector<OldMemory> old_memory;
};

/// How the library itself has shared a storage.
struct Sharing {
  std::vector<WeakTensor> snapshots;
  bool is_flat_buffer = false;
};

// These are never destroyed, since tensors may outlive any static.
WeakMap<WeakTensor, Followers>& all_followers() {
  static auto& map = *new WeakMap<WeakTensor, Followers>;
  return map;
}

WeakMap<WeakStorage, Sharing>& all_sharing() {
  static auto& map = *new WeakMap<WeakStorage, Sharing>;
  return map;
}

Followers followers_of(const at::Tensor& tensor) {
  return all_followers().get(tensor.unsafeGetTensorImpl());
}

Sharing sharing_of(const c10::Storage& storage) {
  return all_sharing().get(storage.unsafeGetStorageImpl());
}

/// Returns a meta tensor with the same geometry, in a storage of the same size.
at::Tensor layout_of(const at::Tensor& tensor) {
  const auto bytes = static_cast<std::int64_t>(tensor.storage().nbytes());
  return view_like(tensor, make_storage(nullptr, bytes, c10::kMeta, nullptr));
}

bool is_on(const at::Tensor& tensor, const WeakStorage& storage) {
  return tensor.defined() && tensor.has_storage() &&
         tensor.storage().unsafeGetStorageImpl() == storage._unsafe_get_target();
}

bool lies_within(const at::Tensor& view, const at::Tensor& base) {
  return base.is_non_overlapping_and_dense() && byte_range(base).first <= byte_range(view).first &&
         byte_range(view).second <= byte_range(base).second;
}

/// The view that `base` has for it now, or an undefined tensor if there can be none.
at::Tensor rebuild(const View& view, const at::Tensor& base) {
  const at::Tensor& layout = view.layout;
  const at::Tensor& before = view.base_layout;
  if (same_view(layout, before)) return view_like(base, base.storage());
  if (!lies_within(layout, before) || base.sizes() != before.sizes()) return {};
  for (std::int64_t d = 0; d < base.dim(); ++d) {
    if (base.size(d) > 1 && base.stride(d) != before.stride(d)) return {};
  }
  if (base.dtype() == before.dtype())
    return view_like(layout, base.storage(), byte_range(before).first - byte_range(base).first);
  // A view that reads the bytes as another dtype means nothing after a cast.
  if (layout.dtype() != before.dtype() || layout.is_conj() || layout.is_neg()) return {};
  return view_of(base.storage(), base.scalar_type(), layout.sizes(), layout.strides(),
                 base.storage_offset() + layout.storage_offset() - before.storage_offset());
}

/// Gives the snapshots of a storage memory of their own, unless nothing else uses the storage.
/// Returns whether something does.
bool part_from_snapshots(const c10::Storage& storage) {
  std::vector<at::Tensor> snapshots;
  for (const WeakTensor& weak : sharing_of(storage).snapshots) {
    if (at::Tensor tensor = lock(weak); is_on(tensor, storage.getWeakStorageImpl()))
      snapshots.push_back(std::move(tensor));
  }
  if (storage.use_count() == snapshots.size() + 1) return false;
  for (const at::Tensor& snapshot : snapshots) swap_in(snapshot, snapshot.clone());
  return true;
}

/// Copies the tensor's values into memory that it has left. Returns whether it could.
bool refill(const c10::Storage& storage, const at::Tensor& layout, const at::Tensor& tensor,
            const std::string& name) {
  if (!has_data(storage)) {
    // The values of an offloaded weight get no new memory, which would be outside the budget.
    leave_without_data(storage, name);
    if (!has_data(tensor.storage()) || !covers_storage(layout)) return false;
    const auto bytes = static_cast<std::int64_t>(storage.nbytes());
    move_data(at::empty({bytes}, at::TensorOptions(at::kByte).device(storage.device())).storage(),
              storage);
  }
  view_like(layout, storage).copy_(tensor.detach());
  return true;
}

}  // namespace

void add_view(at::TensorList bases, const at::Tensor& view) {
  if (bases.empty()) return;
  const auto* base = std::find_if(bases.begin(), bases.end(), [&](const at::Tensor& candidate) {
    return same_view(view, candidate) || lies_within(view, candidate);
  });
  // A view that no base contains cannot follow by itself. If it has data, it counts as old memory.
  if (base == bases.end() && !view.is_meta()) return;
  if (base == bases.end()) base = bases.begin();
  if (view.requires_grad() && !view.is_view()) pass_gradient_to(*base, view);
  all_followers().update(weak_tensor(*base), [&](Followers& followers) {
    followers.views.push_back({weak_tensor(view), view.storage().getWeakStorageImpl(),
                               layout_of(view), layout_of(*base)});
  });
}

void add_old_memory(const at::Tensor& tensor, const at::Tensor& old) {
  if (old.is_meta() || sharing_of(old.storage()).is_flat_buffer) return;
  all_followers().update(weak_tensor(tensor), [&](Followers& followers) {
    std::erase_if(followers.old_memory, [&](const OldMemory& known) {
      return is_on(old, known.storage) && same_view(old, known.layout);
    });
    followers.old_memory.push_back({old.storage().getWeakStorageImpl(), layout_of(old)});
  });
}

Aliases aliases_of(const at::Tensor& tensor) {
  const Followers followers = followers_of(tensor);
  Aliases aliases;
  for (const View& view : followers.views) {
    if (at::Tensor follower = lock(view.tensor); follower.defined())
      aliases.views.push_back(std::move(follower));
  }
  for (const OldMemory& memory : followers.old_memory) {
    const c10::Storage storage(memory.storage.lock());
    if (storage && !is_on(tensor, memory.storage) && tensor.sizes() == memory.layout.sizes())
      aliases.old_memory.push_back(view_like(memory.layout, storage));
  }
  return aliases;
}

void pass_followers(const at::Tensor& from, const at::Tensor& to) {
  const Followers passed = followers_of(from);
  if (from.is_same(to) || (passed.views.empty() && passed.old_memory.empty())) return;
  all_followers().update(weak_tensor(to), [&](Followers& followers) {
    for (const View& view : passed.views) followers.views.push_back(view);
    for (const OldMemory& memory : passed.old_memory) followers.old_memory.push_back(memory);
  });
}

void update_views(const at::Tensor& tensor, const std::string& name) {
  std::vector<View> views = followers_of(tensor).views;
  if (views.empty()) return;
  std::erase_if(views, [](const View& view) { return !is_on(lock(view.tensor), view.storage); });
  for (View& view : views) {
    const at::Tensor follower = lock(view.tensor);
    if (!follower.defined()) continue;
    const bool was_view = follower.is_view();
    at::Tensor value = rebuild(view, tensor);
    if (!value.defined()) {
      const auto bytes = static_cast<std::int64_t>(view.layout.storage().nbytes());
      // On the meta device, ops would succeed without asking for the data.
      const c10::Device device = tensor.is_meta() ? c10::kCPU : tensor.device();
      value = view_like(view.layout, make_storage(nullptr, bytes, device, nullptr));
      leave_without_data(value.storage(), name);
    } else if (is_marked(tensor)) {
      mark(value);
    }
    swap_in(follower, value);
    if (was_view) pass_gradient_to(tensor, follower);
    view.storage = value.storage().getWeakStorageImpl();
  }
  all_followers().update(weak_tensor(tensor),
                         [&](Followers& all) { all.views = std::move(views); });
}

at::Tensor update_old_memory(const at::Tensor& tensor, const std::string& name,
                             bool has_new_values) {
  const std::vector<OldMemory> before = followers_of(tensor).old_memory;
  if (before.empty()) return {};
  const c10::NoGradGuard no_grad;
  std::vector<OldMemory> after;
  at::Tensor way_back;
  for (OldMemory memory : before) {
    const c10::Storage storage(memory.storage.lock());
    if (!storage || is_on(tensor, memory.storage) || tensor.sizes() != memory.layout.sizes())
      continue;
    memory.is_stale = memory.is_stale || has_new_values;
    if (memory.is_stale && !tensor.is_meta()) {
      if (!part_from_snapshots(storage)) continue;
      memory.is_stale = !refill(storage, memory.layout, tensor, name);
      const bool fits = !memory.is_stale && !is_marked(tensor) &&
                        storage.device() == tensor.device() &&
                        memory.layout.dtype() == tensor.dtype();
      if (fits && !way_back.defined()) way_back = view_like(memory.layout, storage);
    }
    after.push_back(std::move(memory));
  }
  all_followers().update(weak_tensor(tensor),
                         [&](Followers& all) { all.old_memory = std::move(after); });
  return way_back;
}

void leave_without_data(const c10::Storage& storage, const std::string& name) {
  hollow_out(storage, nullptr,
             printable(text(
                 "this tensor was a view of ", name.empty() ? "a parameter" : "'" + name + "'",
                 ", and could not follow it to its new data. Take the view again after the load, "
                 "or inside forward")));
}

at::Tensor snapshot_of(const at::Tensor& tensor) {
  // Unlike `detach`, this has a version counter of its own, so it does not pass for a view.
  at::Tensor snapshot = tensor.variable_data();
  all_sharing().update(tensor.storage().getWeakStorageImpl(), [&](Sharing& sharing) {
    auto& snapshots = sharing.snapshots;
    if (snapshots.size() == snapshots.capacity()) {
      std::erase_if(snapshots, [](const WeakTensor& weak) { return weak.expired(); });
      snapshots.reserve(2 * snapshots.size());
    }
    snapshots.push_back(weak_tensor(snapshot));
  });
  return snapshot;
}

void note_flat_buffer(const at::Tensor& tensor) {
  // From here on, only a view that is taken in the flat buffer shares the tensor's version counter.
  if (!tensor.is_inference() && followers_of(tensor).views.empty())
    tensor.unsafeGetTensorImpl()->set_version_counter(c10::VariableVersion(tensor._version()));
  all_sharing().update(tensor.storage().getWeakStorageImpl(),
                       [](Sharing& sharing) { sharing.is_flat_buffer = true; });
}

void require_views_can_follow(const at::Tensor& tensor, const std::string& name) {
  // A tensor shares its version counter with all that was made from it by a view op or `detach`.
  if (tensor.unsafeGetTensorImpl()->version_counter().unique()) return;
  if (!sharing_of(tensor.storage()).is_flat_buffer || !followers_of(tensor).views.empty()) return;
  fail("'", name,
       "' lies in a flat buffer, and another tensor is a view of it, which would keep the "
       "old values. Release that view first");
}

}  // namespace bigtorch::detail
