// What torch's pickles mean. The calls are those of torch/_utils.py.

#include "formats/pickled_tensors.h"

#include <algorithm>
#include <unordered_set>

#include "bigtorch/detail/core/system.h"
#include "bigtorch/detail/io/unreadable.h"
#include "formats/numpy.h"
#include "formats/pickle_walk.h"

namespace bigtorch::detail {
namespace {

using PickleKind = Pickle::Kind;
using PickleValue = Pickle::Value;

std::string_view torch_name(const Pickle& pickle, PickleValue global) {
  return pickle.global_name(global, "torch");
}

/// Validates the call that would rebuild a tensor, and finds the tensor's bytes.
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
        refuse(name, why_not_dense(called, arguments));
      }
    }
    refuse(name, "is malformed");
  }

 private:
  [[noreturn]] void refuse(const std::string& name, const std::string& cause) const {
    fail<CheckpointError>("'", name, "' in ", origin_, " ", cause);
  }

  [[nodiscard]] std::string why_not_dense(std::string_view called, PickleValue arguments) const {
    if (called.starts_with("_rebuild_sparse")) return "is a sparse tensor, which is not supported";
    if (called == "_rebuild_qtensor") return "is a quantised tensor, which is not supported";
    if (called != "_rebuild_wrapper_subclass")
      return text("is not a dense tensor with data (", called.substr(0, 64), ")");
    const std::string_view type = pickle_.global_name(pickle_.item(arguments, 0), "");
    if (type == "DTensor") return "is a DTensor, one rank's part of a distributed checkpoint";
    return text("is of the tensor subclass ", type.substr(0, 64), ", which is not supported");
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

/// Counts the tensor that was added last towards its top-level entry.
void add_to_entry(FileContents& contents, const PickledTensor& tensor) {
  if (tensor.entry_length == 0) return;
  const std::string name = tensor.name.substr(0, tensor.entry_length);
  auto& entries = contents.entries;
  if (entries.empty() || entries.back().name != name)
    entries.push_back({.name = name, .first = contents.tensors.size() - 1});
  entries.back().count = contents.tensors.size() - entries.back().first;
  entries.back().is_plain = entries.back().is_plain || tensor.is_plain;
}

}  // namespace

std::optional<at::ScalarType> storage_dtype(const Pickle& pickle, Pickle::Value id) {
  const std::string_view type = torch_name(pickle, pickle.item(id, 1));
  if (type == "UntypedStorage" || type == "QUInt8Storage" || type == "QInt8Storage")
    return at::kByte;
  return type == "QInt32Storage" ? at::kInt : find_dtype(&DtypeNames::storage, type);
}

FileContents pickled_tensors(const Pickle& pickle, const std::string& origin,
                             const FindStorage& find_storage, bool big_endian) {
  PickleListing listing = list_pickled_tensors(pickle, origin);
  if (listing.tensors.empty()) fail<CheckpointError>(origin, " holds no tensors");
  FileContents contents{.left_out = std::move(listing.left_out)};
  const TensorBuilder builder(pickle, origin, find_storage, big_endian);
  NumpyReader numpy(pickle, origin);
  // A defect matters only in a tensor that is needed, and that is not known yet.
  const auto build = [&](const PickledTensor& tensor) {
    try {
      if (contents.tensors.contains(tensor.name))
        fail<CheckpointError>(origin, " holds two tensors named '", tensor.name, "'");
      return is_numpy_array(pickle, tensor.value) ? numpy.read(tensor.name, tensor.value)
                                                  : builder.build(tensor.name, tensor.value);
    } catch (const CheckpointError& error) {
      return unreadable_tensor(error.what());
    }
  };
  for (const PickledTensor& tensor : listing.tensors) {
    if (contents.tensors.set(tensor.name, build(tensor))) add_to_entry(contents, tensor);
  }
  const std::unordered_set optimizers(listing.optimizers.begin(), listing.optimizers.end());
  for (NestedEntry& entry : contents.entries) entry.is_optimizer = optimizers.contains(entry.name);
  return contents;
}

}  // namespace bigtorch::detail
