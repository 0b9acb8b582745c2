#pragma once

// The end of an init guard: parameters go to the target device, and all else is computed.

#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "bigtorch/detail/core/followers.h"
#include "bigtorch/detail/core/origin.h"
#include "bigtorch/detail/init/new_storage.h"
#include "bigtorch/detail/weight/hollow.h"
#include "bigtorch/module/tree.h"

namespace bigtorch::detail {

class InitFinisher {
 public:
  InitFinisher(NewStorages& storages, c10::Device target, bool include_buffers)
      : storages_(storages), target_(target), include_buffers_(include_buffers) {}

  /// `made` lists the results of the constructors' ops. Without a model, a parameter is what
  /// requires a gradient.
  void finish(const ModuleTree* model, const std::vector<WeakTensor>& made) && {
    const Unintercepted plain;
    for (int i = 0; model != nullptr && i < model->size(); ++i) {
      const ModuleTree::Node& node = (*model)[i];
      if (!node.is_module())
        add(node.tensor, /*is_registered=*/true, node.is_parameter(), node.name);
    }
    for (const WeakTensor& weak : made) {
      const at::Tensor tensor = lock(weak);
      if (!tensor.defined()) continue;
      const bool is_parameter = model == nullptr && looks_like_parameter(tensor);
      add(tensor, is_parameter, is_parameter, "");
      const auto users = users_.find(storage_of(tensor));
      if (model == nullptr && include_buffers_ && users != users_.end()) users->second.moves = true;
    }
    for (auto& [address, users] : users_) place(storages_.at(address), users);
    users_.clear();
    // This goes by storage, since `tensor.data()` makes a tensor without any op.
    for (auto& [address, record] : storages_) {
      if (const c10::Storage storage(record.storage.lock()); storage)
        make_ordinary(record, storage);
    }
  }

 private:
  /// The living tensors of one storage.
  struct Users {
    c10::SmallVector<at::Tensor, 1> registered;
    std::vector<at::Tensor> others;
    bool moves = false;
    std::string name;
  };

  [[nodiscard]] static bool looks_like_parameter(const at::Tensor& tensor) {
    const bool views_parameter = tensor.is_view() && tensor._base().requires_grad();
    return tensor.requires_grad() && !views_parameter && tensor.is_leaf();
  }

  void add(const at::Tensor& tensor, bool is_registered, bool is_parameter,
           const std::string& name) {
    if (!storages_.contains(storage_of(tensor)) ||
        !seen_.insert(tensor.unsafeGetTensorImpl()).second)
      return;
    Users& users = users_[storage_of(tensor)];
    if (!is_registered) return users.others.push_back(tensor);
    users.registered.push_back(tensor);
    if (users.name.empty()) users.name = name;
    users.moves = users.moves || is_parameter || include_buffers_;
  }

  static void make_ordinary(NewStorage& record, const c10::Storage& storage) {
    record.run_postponed_fill();
    compute(storage);
    stop_watching_pointer(storage);
  }

  /// All the tensors of a storage move together, so that ties and views survive.
  void place(NewStorage& record, const Users& users) const {
    const c10::Storage old(record.storage.lock());
    const bool is_emptied = users.moves && target_.is_meta();
    const bool is_arbitrary = record.is_random || is_unfilled(view_of(old, at::kByte, {0}));
    const c10::Storage moved =
        users.moves ? storage_on_target(record, old, users.name) : c10::Storage();
    const auto place_one = [&](const at::Tensor& tensor) {
      if (!tensor.requires_grad() && !is_emptied)
        set_origin(tensor, is_arbitrary ? Origin::kArbitrary : Origin::kComputed);
      if (!moved) return;
      const at::Tensor value = view_like(tensor, moved);
      if (is_emptied) mark(value);
      swap_in(tensor, value);
    };
    for (const at::Tensor& tensor : users.others) place_one(tensor);
    for (const at::Tensor& tensor : users.registered) place_one(tensor);
    for (const at::Tensor& tensor : users.others) add_view(users.registered, tensor);
    if (!moved || moved.unsafeGetStorageImpl() == old.unsafeGetStorageImpl() || old.unique())
      return;
    // Something that no op made, such as `weight.data()`, is still on the old storage.
    if (!has_data(old)) leave_without_data(old, users.name);
    for (const at::Tensor& tensor : users.registered)
      add_old_memory(tensor, view_like(tensor, old));
  }

  [[nodiscard]] c10::Storage storage_on_target(NewStorage& record, const c10::Storage& storage,
                                               const std::string& name) const {
    const auto bytes = static_cast<std::int64_t>(storage.nbytes());
    if (!target_.is_meta()) {
      make_ordinary(record, storage);
      return view_of(storage, at::kByte, {bytes}).to(target_).storage();
    }
    record.postponed_fill = nullptr;
    c10::Storage empty = make_storage(nullptr, bytes, c10::kMeta, nullptr);
    make_empty(empty, name);
    return empty;
  }

  NewStorages& storages_;
  c10::Device target_;
  bool include_buffers_;
  std::unordered_map<const c10::StorageImpl*, Users> users_;
  std::unordered_set<const c10::TensorImpl*> seen_;
};

}  // namespace bigtorch::detail
