// What torch's pickles mean. The calls are those of torch/_utils.py.

#include "formats/pickled_tensors.h"

#include <algorithm>
#include <array>
#include <set>

#include "bigtorch/detail/core/names.h"
#include "bigtorch/detail/core/system.h"
#include "formats/tensor_fields.h"

namespace bigtorch::detail {
namespace {

using PickleKind = Pickle::Kind;
using PickleValue = Pickle::Value;

/// The name of one of torch's globals, or nothing.
std::string_view torch_name(const Pickle& pickle, PickleValue global) {
  if (global.kind != PickleKind::kGlobal ||
      !is_within(pickle.string(pickle.item(global, 0)), "torch"))
    return {};
  return pickle.string(pickle.item(global, 1));
}

struct Found {
  std::string name;
  /// The length of the name's first key, if the tensor lies below the top level.
  std::size_t top;
  PickleValue tensor;
};

/// Lists the tensors in dicts, lists and modules. Objects of any other class are skipped.
class TensorFinder {
 public:
  TensorFinder(const Pickle& pickle, const std::string& origin)
      : pickle_(pickle), origin_(origin) {}

  std::vector<Found> find() && {
    visit(pickle_.root());
    return std::move(found_);
  }

 private:
  static constexpr std::size_t kMostDepth = 256;

  void visit(PickleValue value) {
    spend(16);
    if (value.kind < PickleKind::kSequence || value.kind == PickleKind::kPersistent) return;
    if (value.kind == PickleKind::kObject &&
        torch_name(pickle_, pickle_.item(value, 0)).starts_with("_rebuild")) {
      spend(std::ssize(name_) + 256);
      found_.push_back({name_.empty() ? "tensor" : name_, top_ < name_.size() ? top_ : 0, value});
      return;
    }
    if (!path_.insert(value.number).second) return;
    if (path_.size() > kMostDepth)
      fail<CheckpointError>(origin_, " nests more than ", kMostDepth, " levels deep");
    const auto items = pickle_.items(value);
    if (value.kind == PickleKind::kSequence) {
      for (std::size_t i = 0; i < items.size(); ++i) visit_child(std::to_string(i), items[i]);
    } else if (value.kind == PickleKind::kDict) {
      visit_pairs(items);
    } else {
      visit_object(value);
    }
    path_.erase(value.number);
  }

  void visit_object(PickleValue object) {
    const PickleValue type = pickle_.item(object, 0);
    const PickleValue state = pickle_.item(object, 2);
    visit_pairs(pickle_.items(object).subspan(Pickle::kObjectHead));
    if (pickle_.string(pickle_.item(type, 1)) == "OrderedDict") {
      // Python 2 passed the items as an argument.
      for (const PickleValue pair : pickle_.items(pickle_.item(pickle_.item(object, 1), 0)))
        visit_pairs(pickle_.items(pair));
    } else if (is_within(pickle_.string(pickle_.item(type, 0)), "__torch__")) {
      visit(state);
    } else if (state.kind == PickleKind::kDict) {
      // A whole torch.nn.Module.
      const auto fields = pickle_.items(state);
      for (std::size_t i = 0; i + 1 < fields.size(); i += 2) {
        spend(16);
        const std::string_view key = pickle_.string(fields[i]);
        if (key == "_parameters" || key == "_buffers" || key == "_modules") visit(fields[i + 1]);
      }
    }
  }

  void visit_pairs(std::span<const PickleValue> items) {
    spend(16);
    for (std::size_t i = 0; i + 1 < items.size(); i += 2) {
      const bool numbered = items[i].kind == PickleKind::kInteger;
      visit_child(numbered ? std::to_string(items[i].number) : pickle_.string(items[i]),
                  items[i + 1]);
    }
  }

  void visit_child(std::string_view key, PickleValue value) {
    spend(std::ssize(key));
    const std::size_t length = name_.size();
    if (length == 0) top_ = key.size();
    (name_ += length == 0 ? "" : ".") += key;
    visit(value);
    name_.resize(length);
  }

  /// Shared containers can make a few bytes stand for any number of names.
  void spend(std::int64_t bytes) {
    if ((budget_ -= bytes) < 0)
      fail<CheckpointError>(origin_, " has a pickle of too many objects: save it in shards");
  }

  const Pickle& pickle_;
  const std::string& origin_;
  std::string name_;
  std::size_t top_ = 0;
  std::set<std::int64_t> path_;
  std::int64_t budget_ = 96 * kMiB;
  std::vector<Found> found_;
};

/// The top-level entry that holds the weights, or "" if the whole file does.
std::string choose_key(const std::vector<Found>& found, const std::string& origin) {
  constexpr auto kWeights =
      std::to_array<std::string_view>({"state_dict", "model", "model_state_dict", "model_state",
                                       "module", "net", "ema", "weights", "params"});
  constexpr auto kTraining =
      std::to_array<std::string_view>({"optim", "sched", "scaler", "rng", "callbacks", "loops"});
  std::set<std::string> candidates;
  bool is_training_file = false;
  for (const Found& tensor : found) {
    if (tensor.top == 0) continue;
    const std::string top = tensor.name.substr(0, tensor.top);
    const bool training =
        top == "opt" || std::any_of(kTraining.begin(), kTraining.end(),
                                    [&](auto part) { return top.find(part) != std::string::npos; });
    is_training_file =
        is_training_file || training || std::count(kWeights.begin(), kWeights.end(), top) > 0;
    if (!training) candidates.insert(top);
  }
  if (!is_training_file || candidates.empty()) return "";
  if (candidates.size() > 1) {
    fail<CheckpointError>(origin, " holds several sets of weights: ", join(candidates),
                          ". Choose one with the option 'key'");
  }
  return *candidates.begin();
}

class TensorBuilder {
 public:
  TensorBuilder(const Pickle& pickle, const std::string& origin, const FindStorage& find_storage,
                bool big_endian)
      : pickle_(pickle), origin_(origin), find_storage_(find_storage), big_endian_(big_endian) {}

  [[nodiscard]] LazyTensor build(const std::string& name, PickleValue object) const {
    PickleValue function = pickle_.item(object, 0);
    PickleValue arguments = pickle_.item(object, 1);
    for (int wrappers = 0; wrappers < 4; ++wrappers) {
      const std::string_view called = torch_name(pickle_, function);
      if (called.starts_with("_rebuild_tensor"))
        return dense(name, arguments, called == "_rebuild_tensor_v3");
      if (called.starts_with("_rebuild_parameter")) {
        function = pickle_.item(pickle_.item(arguments, 0), 0);
        arguments = pickle_.item(pickle_.item(arguments, 0), 1);
      } else if (called.starts_with("_rebuild_from_type")) {
        function = pickle_.item(arguments, 0);
        arguments = pickle_.item(arguments, 2);
      } else {
        refuse(name, called.starts_with("_rebuild_sparse")
                         ? "is a sparse tensor, which is not supported"
                     : called == "_rebuild_qtensor"
                         ? "is a quantised tensor, which is not supported"
                         : text("is not a dense tensor with data (", called, ")"));
      }
    }
    refuse(name, "is malformed");
  }

 private:
  [[noreturn]] void refuse(const std::string& name, const std::string& cause) const {
    fail<CheckpointError>("'", name, "' in ", origin_, " ", cause);
  }

  [[nodiscard]] std::int64_t count(const std::string& name, PickleValue value) const {
    if (value.kind != PickleKind::kInteger || value.number < 0 ||
        value.number > std::int64_t{1} << 47) {
      refuse(name, "has an absurd size, stride or offset");
    }
    return value.number;
  }

  [[nodiscard]] Shape counts(const std::string& name, PickleValue list) const {
    if (list.kind != PickleKind::kSequence || pickle_.items(list).size() > kMostDims)
      refuse(name, "has a malformed shape");
    Shape result;
    for (const PickleValue item : pickle_.items(list)) result.push_back(count(name, item));
    return result;
  }

  /// The arguments are storage, offset, sizes, strides, requires_grad, hooks, [dtype,] metadata.
  [[nodiscard]] LazyTensor dense(const std::string& name, PickleValue arguments,
                                 bool has_dtype) const {
    const auto argument = [&](std::size_t i) { return pickle_.item(arguments, i); };
    const auto dtype = has_dtype ? find_dtype(&DtypeNames::python, torch_name(pickle_, argument(6)))
                                 : storage_dtype(pickle_, argument(0));
    if (argument(0).kind != PickleKind::kPersistent) refuse(name, "has no storage in the file");
    if (!dtype)
      refuse(name,
             text("has a dtype that is not supported: ",
                  torch_name(pickle_, has_dtype ? argument(6) : pickle_.item(argument(0), 1))));
    if (!pickle_.items(argument(has_dtype ? 7 : 6)).empty())
      refuse(name, "is a lazily conjugated or negated view: resolve it before saving");

    const ZipArchive::Record storage = find_storage_(pickle_.string(pickle_.item(argument(0), 2)));
    // The oldest files can make a storage a view of another: (key, offset, size).
    const PickleValue view = pickle_.item(argument(0), 5);
    const std::int64_t offset =
        count(name, argument(1)) +
        (view.kind == PickleKind::kSequence ? count(name, pickle_.item(view, 1)) : 0);
    Piece piece{.file = storage.source,
                .offset = storage.offset + offset * dtype_byte_size(*dtype),
                .sizes = counts(name, argument(2)),
                .strides = counts(name, argument(3)),
                .big_endian = big_endian_};
    const auto span = checked_extent(piece.sizes, piece.strides);
    if (!span || (*span > 0 && (offset + *span) * dtype_byte_size(*dtype) > storage.size))
      refuse(name, "reaches past the end of its storage");
    if (byte_size(piece.sizes, *dtype) > std::max(storage.size, 1024 * kMiB))
      refuse(name, "repeats its storage to over 1 GiB");
    return {*dtype, std::move(piece)};
  }

  const Pickle& pickle_;
  const std::string& origin_;
  const FindStorage& find_storage_;
  bool big_endian_;
};

}  // namespace

std::optional<at::ScalarType> storage_dtype(const Pickle& pickle, Pickle::Value id) {
  const std::string_view type = torch_name(pickle, pickle.item(id, 1));
  if (type == "UntypedStorage" || type == "QUInt8Storage" || type == "QInt8Storage")
    return at::kByte;
  return type == "QInt32Storage" ? at::kInt : find_dtype(&DtypeNames::storage, type);
}

LazyTensors pickled_tensors(const Pickle& pickle, const std::string& origin,
                            const std::optional<std::string>& key, const FindStorage& find_storage,
                            bool big_endian) {
  const std::vector<Found> found = TensorFinder(pickle, origin).find();
  // A module's children may have any name, and are all its own.
  const bool is_module = pickle.root().kind == PickleKind::kObject &&
                         pickle.items(pickle.root()).size() == Pickle::kObjectHead;
  const std::string chosen = key ? *key : is_module ? "" : choose_key(found, origin);
  const std::string prefix = chosen.empty() ? "" : chosen + ".";
  const TensorBuilder builder(pickle, origin, find_storage, big_endian);
  LazyTensors tensors;
  std::set<std::string> others;
  for (const auto& [name, top, value] : found) {
    if (!name.starts_with(prefix)) {
      if (top > 0) others.insert(name.substr(0, top));
    } else if (!tensors.set(name.substr(prefix.size()), builder.build(name, value))) {
      fail<CheckpointError>(origin, " holds two tensors named '", name, "'");
    }
  }
  if (tensors.empty() && !chosen.empty())
    fail<CheckpointError>(origin, " has no weights under '", chosen, "'. It has: ", join(others));
  if (tensors.empty()) fail<CheckpointError>(origin, " holds no tensors");
  return tensors;
}

}  // namespace bigtorch::detail
