#include "formats/pytorch/pickle_walk.h"

#include <set>

#include "bigtorch/detail/core/system.h"
#include "formats/pytorch/numpy.h"

namespace bigtorch::detail {
namespace {

class PickleWalker {
 public:
  PickleWalker(const Pickle& pickle, const std::string& origin)
      : pickle_(pickle), origin_(origin) {}

  PickleListing walk() && {
    visit(pickle_.root());
    return std::move(listing_);
  }

 private:
  using Kind = Pickle::Kind;
  using Value = Pickle::Value;

  static constexpr std::size_t kMostDepth = 256;

  [[nodiscard]] bool is_torch_tensor(Value value) const {
    const std::string_view called = pickle_.class_name(value, "torch");
    return called.starts_with("_rebuild") || is_old_variable(called) ||
           is_tensor_number(pickle_, value);
  }

  void visit(Value value) {
    spend(16);
    if (value.kind < Kind::kSequence) return;
    if (is_torch_tensor(value) || is_numpy_array(pickle_, value)) {
      spend(std::ssize(name_) + 256);
      listing_.tensors.push_back({name_.empty() ? "tensor" : name_, value,
                                  entry_length_ < name_.size() ? entry_length_ : 0,
                                  objects_entered_ == 0 && is_torch_tensor(value)});
      return;
    }
    if (value.kind == Kind::kPersistent) return leave_out(name_.empty() ? "storage" : name_);
    if (path_.size() == kMostDepth) {
      // A linked list of some class's objects is no reason to refuse the weights beside it.
      if (objects_entered_ > 0) return leave_out(name_);
      fail<CheckpointError>(origin_, " nests more than ", kMostDepth, " levels deep");
    }
    if (!path_.insert(value.number).second) return;
    const auto items = pickle_.items(value);
    if (value.kind == Kind::kSequence) {
      for (std::size_t i = 0; i < items.size(); ++i) visit_child(std::to_string(i), items[i]);
    } else if (value.kind == Kind::kDict) {
      is_module_state(value) ? visit_module(value) : visit_pairs(items);
    } else {
      visit_object(value);
    }
    path_.erase(value.number);
  }

  void visit_object(Value object) {
    const Value type = pickle_.item(object, 0);
    const Value arguments = pickle_.item(object, 1);
    const Value state = pickle_.item(object, 2);
    const std::string_view called = pickle_.global_name(type, "");
    visit_pairs(pickle_.pairs(object));
    if (called == "OrderedDict") {
      // Python 2 passed the items as an argument.
      for (const Value pair : pickle_.items(pickle_.item(arguments, 0)))
        visit_pairs(pickle_.items(pair));
    } else if (!pickle_.global_name(type, "__torch__").empty()) {
      // A TorchScript module, whose state is its attributes.
      ++modules_entered_;
      visit(state);
      --modules_entered_;
    } else if (is_module_state(state)) {
      visit_module(state);
    } else if (objects_seen_.insert(object.number).second) {
      // Such objects often refer to each other, so each is listed under its first name only.
      ++objects_entered_;
      visit_arguments(called, arguments);
      visit_attributes(state);
      --objects_entered_;
    }
  }

  /// A wrapper's tensors keep the names that they have in the thing that it wraps.
  void visit_arguments(std::string_view called, Value arguments) {
    if (called == "OptimizedModule" || called == "reduce_graph_module" ||
        called == "restore_type_tag" || called == "build_tensorlist") {
      visit(pickle_.item(arguments, 0));
    } else {
      // Protocol 1 rebuilds a subclass of dict or list from its class, its base and its items.
      visit(called == "_reconstructor" ? pickle_.item(arguments, 2) : arguments);
    }
  }

  void visit_attributes(Value state) {
    const auto items = pickle_.items(state);
    if (state.kind == Kind::kSequence && items.size() == 2 && items[1].kind == Kind::kDict) {
      // A class with __slots__ has two dicts of attributes.
      for (const Value attributes : items) visit(attributes);
    } else {
      // UserDict and UserList keep their items in the one attribute "data".
      const bool only_data = state.kind == Kind::kDict && items.size() == 2 &&
                             pickle_.string(items[0]) == "data" && !is_torch_tensor(items[1]);
      visit(only_data ? items[1] : state);
    }
  }

  [[nodiscard]] bool is_module_state(Value state) {
    if (state.kind != Kind::kDict) return false;
    const auto fields = pickle_.items(state);
    spend(std::ssize(fields));
    for (std::size_t i = 0; i < fields.size(); i += 2) {
      if (pickle_.string(fields[i]) == "_modules") return true;
    }
    return false;
  }

  /// The attributes of a torch.nn.Module, under the names that its state dict would have.
  void visit_module(Value state) {
    ++modules_entered_;
    const auto fields = pickle_.items(state);
    for (std::size_t i = 0; i + 1 < fields.size(); i += 2) {
      spend(16);
      const std::string key(pickle_.string(fields[i]).substr(0, 256));
      if (key == "_parameters" || key == "_buffers" || key == "_modules") visit(fields[i + 1]);
      if (is_torch_tensor(fields[i + 1])) leave_out(child_name(name_, key));
    }
    --modules_entered_;
  }

  void visit_pairs(std::span<const Value> items) {
    spend(16);
    for (std::size_t i = 0; i + 1 < items.size(); i += 2) {
      const bool numbered = items[i].kind == Kind::kInteger;
      visit_child(numbered ? std::to_string(items[i].number) : pickle_.string(items[i]),
                  items[i + 1]);
    }
  }

  void visit_child(std::string_view key, Value value) {
    spend(std::ssize(key));
    const std::size_t length = name_.size();
    // A module's children may have any name, and are all its own.
    if (length == 0) entry_length_ = modules_entered_ == 0 ? key.size() : 0;
    // The state of every optimizer in torch.optim has this key.
    if (key == "param_groups" && length > 0 && is_optimizer_entry()) {
      spend(static_cast<std::int64_t>(entry_length_) + 32);
      listing_.optimizers.push_back(name_.substr(0, entry_length_));
    }
    (name_ += length == 0 ? "" : ".") += key;
    visit(value);
    name_.resize(length);
  }

  /// Whether the dict being visited is a top-level entry itself, or an item of a list that is one.
  [[nodiscard]] bool is_optimizer_entry() const {
    const std::string_view below = std::string_view(name_).substr(entry_length_);
    return below.find_first_not_of(".0123456789") == std::string_view::npos;
  }

  void leave_out(std::string name) {
    spend(std::ssize(name) + 32);
    listing_.left_out.push_back(std::move(name));
  }

  /// Shared containers can make a few bytes stand for any number of names.
  void spend(std::int64_t bytes) {
    if ((budget_ -= bytes) < 0)
      fail<CheckpointError>(origin_, " has a pickle of too many objects: save it in shards");
  }

  const Pickle& pickle_;
  const std::string& origin_;
  std::string name_;
  std::size_t entry_length_ = 0;
  /// The containers from the root down to here, so that a cycle ends.
  std::set<std::int64_t> path_;
  std::set<std::int64_t> objects_seen_;
  int modules_entered_ = 0;
  int objects_entered_ = 0;
  std::int64_t budget_ = 96 * kMiB;
  PickleListing listing_;
};

}  // namespace

PickleListing list_pickled_tensors(const Pickle& pickle, const std::string& origin) {
  return PickleWalker(pickle, origin).walk();
}

}  // namespace bigtorch::detail
