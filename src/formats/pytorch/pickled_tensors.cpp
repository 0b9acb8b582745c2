// What torch's pickles mean. The calls are those of torch/_utils.py.

#include "formats/pytorch/pickled_tensors.h"

#include <algorithm>
#include <unordered_set>

#include "bigtorch/detail/core/system.h"
#include "bigtorch/detail/io/unreadable.h"
#include "formats/computed.h"
#include "formats/nested.h"
#include "formats/pytorch/numpy.h"
#include "formats/pytorch/pickle_walk.h"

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
                bool big_endian, const FindTensor& find_tensor)
      : pickle_(pickle),
        origin_(origin),
        find_storage_(find_storage),
        big_endian_(big_endian),
        find_tensor_(find_tensor),
        numpy_(pickle, origin) {}

  [[nodiscard]] LazyTensor build(const std::string& name, PickleValue object, int wrappers = 0) {
    if (is_numpy_array(pickle_, object)) return numpy_.read(name, object);
    if (is_tensor_number(pickle_, object) && find_tensor_)
      return find_tensor_(pickle_.string(pickle_.item(object, 0)));
    if (object.kind != PickleKind::kObject || wrappers > 4) refuse(name, "is malformed");
    std::string_view called = pickle_.class_name(object, "torch");
    PickleValue arguments = pickle_.item(object, 1);
    if (called.starts_with("_rebuild_from_type")) {
      called = torch_name(pickle_, pickle_.item(arguments, 0));
      arguments = pickle_.item(arguments, 2);
    }
    if (called.starts_with("_rebuild_tensor"))
      return dense(name, arguments, called == "_rebuild_tensor_v3");
    // An old variable has its tensor first in its state, unless it was given as an argument.
    if (is_old_variable(called) && pickle_.item(object, 2).kind == PickleKind::kSequence)
      arguments = pickle_.item(object, 2);
    const auto wrapped = [&] { return build(name, pickle_.item(arguments, 0), wrappers + 1); };
    if (called.starts_with("_rebuild_parameter") || is_old_variable(called)) return wrapped();
    if (called.starts_with("_rebuild_device_tensor") || called == "_rebuild_xla_tensor")
      return in_own_dtype(name, wrapped(), pickle_.item(arguments, 1));
    refuse(name, why_not_dense(called, arguments));
  }

 private:
  [[noreturn]] void refuse(const std::string& name, const std::string& cause) const {
    fail<CheckpointError>("'", name, "' in ", origin_, " ", cause);
  }

  /// A tensor of XLA was once saved through NumPy, which has no bfloat16, and so as float32.
  [[nodiscard]] LazyTensor in_own_dtype(const std::string& name, const LazyTensor& stored,
                                        PickleValue global) const {
    const auto dtype = find_dtype(&DtypeNames::python, torch_name(pickle_, global));
    if (dtype == stored.scalar_type()) return stored;
    if (dtype != at::kBFloat16 || stored.scalar_type() != at::kFloat)
      refuse(name, "is stored in another dtype than its own");
    if (stored.nbytes() == 0)
      return {at::kBFloat16, {.sizes = {stored.sizes().begin(), stored.sizes().end()}}};
    return computed_tensor(stored, at::kBFloat16, stored.sizes(), [stored](RowRange rows) {
      return read_rows_here(stored, rows).to(at::kBFloat16);
    });
  }

  [[nodiscard]] std::string why_not_dense(std::string_view called, PickleValue arguments) const {
    if (called.starts_with("_rebuild_sparse")) return "is a sparse tensor, which is not supported";
    if (called.starts_with("_rebuild_meta")) return "is a meta tensor, which has no data";
    if (called == "_rebuild_qtensor") return "is a quantised tensor, which is not supported";
    if (called != "_rebuild_wrapper_subclass")
      return text("is not a dense tensor with data (", called.substr(0, 64), ")");
    const std::string_view type = pickle_.global_name(pickle_.item(arguments, 0), "");
    if (type == "DTensor")
      return "is a DTensor, one rank's part of a distributed checkpoint. Save the model with "
             "torch.distributed.checkpoint, whose folders load.";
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
    return view_of_storage(
        storage, *dtype,
        {counts(name, argument(2)), counts(name, argument(3)), offset, big_endian_},
        "'" + name + "' in " + origin_);
  }

  const Pickle& pickle_;
  const std::string& origin_;
  const FindStorage& find_storage_;
  bool big_endian_;
  const FindTensor& find_tensor_;
  NumpyReader numpy_;
};

}  // namespace

LazyTensor view_of_storage(const ZipArchive::Record& storage, at::ScalarType dtype,
                           const StorageView& view, const std::string& subject) {
  const std::int64_t element = dtype_byte_size(dtype);
  const auto span = checked_extent(view.sizes, view.strides);
  if (!span || view.offset < 0 || (*span > 0 && view.offset > storage.size / element - *span))
    fail<CheckpointError>(subject, " reaches past the end of its storage");
  if (byte_size(view.sizes, dtype) > std::max(storage.size, 1024 * kMiB))
    fail<CheckpointError>(subject, " repeats its storage to over 1 GiB");
  return {dtype,
          {.file = storage.source,
           .offset = storage.offset + (*span > 0 ? view.offset * element : 0),
           .sizes = view.sizes,
           .strides = view.strides,
           .big_endian = view.big_endian}};
}

std::optional<at::ScalarType> storage_dtype(const Pickle& pickle, Pickle::Value id) {
  const std::string_view type = torch_name(pickle, pickle.item(id, 1));
  if (type == "UntypedStorage" || type == "QUInt8Storage" || type == "QInt8Storage")
    return at::kByte;
  return type == "QInt32Storage" ? at::kInt : find_dtype(&DtypeNames::storage, type);
}

FileContents pickled_tensors(const Pickle& pickle, const std::string& origin,
                             const FindStorage& find_storage, bool big_endian,
                             const FindTensor& find_tensor) {
  PickleListing listing = list_pickled_tensors(pickle, origin);
  FileContents contents{.left_out = std::move(listing.left_out)};
  TensorBuilder builder(pickle, origin, find_storage, big_endian, find_tensor);
  for (const PickledTensor& tensor : listing.tensors) {
    const auto build = [&] {
      if (contents.tensors.contains(tensor.name))
        fail<CheckpointError>(origin, " holds two tensors named '", tensor.name, "'");
      return builder.build(tensor.name, tensor.value);
    };
    if (contents.tensors.set(tensor.name, tensor_or_error(build)))
      count_last_tensor_in(contents, tensor.name.substr(0, tensor.entry_length), tensor.is_plain);
  }
  const std::unordered_set optimizers(listing.optimizers.begin(), listing.optimizers.end());
  for (NestedEntry& entry : contents.entries) entry.is_optimizer = optimizers.contains(entry.name);
  return contents;
}

}  // namespace bigtorch::detail
