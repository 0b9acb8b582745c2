#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string_view>
#include <vector>

#include "bigtorch/detail/core/names.h"
#include "formats/pytorch/cursor.h"

namespace bigtorch::detail {

/// A pickle of protocol 0 to 5 as plain data. A call is recorded and never made. The values refer
/// to the bytes that were read, and to each other by index, so cycles and depth cost nothing.
class Pickle {
 public:
  static constexpr std::int64_t kMostBytes = 128 << 20;

  enum class Kind : std::uint8_t {
    kOther,
    kInteger,
    kString,
    /// Items: the module and the name.
    kGlobal,
    /// A list, tuple or set.
    kSequence,
    /// Items: keys and values in turn.
    kDict,
    /// Items: the callable, its arguments, its state, then any keys and values set on it.
    kObject,
    /// Items: those of the tuple that is its id, or the one string that is.
    kPersistent,
  };

  struct Value {
    Kind kind = Kind::kOther;
    std::int64_t number = 0;
  };

  /// The items of an object that come before its keys and values.
  static constexpr std::size_t kObjectHead = 3;

  /// Reads one pickle, and leaves the cursor after it. `allowance` multiplies the limits on its
  /// memory and its opcodes.
  explicit Pickle(Cursor& in, std::int64_t allowance = 1);

  [[nodiscard]] Value root() const { return root_; }
  [[nodiscard]] const std::vector<Value>& persistent_ids() const { return persistent_ids_; }

  /// A string or bytes. Empty for any other kind.
  [[nodiscard]] std::string_view string(Value value) const {
    return value.kind == Kind::kString ? strings_[value.number] : std::string_view();
  }
  [[nodiscard]] std::span<const Value> items(Value value) const {
    return value.kind >= Kind::kGlobal ? std::span(nodes_[value.number]) : std::span<const Value>();
  }
  /// A value of kind kOther if there is no such item.
  [[nodiscard]] Value item(Value value, std::size_t index) const {
    return index < items(value).size() ? items(value)[index] : Value();
  }
  /// The name of a class or function of this Python package ("" for any), and empty otherwise.
  [[nodiscard]] std::string_view global_name(Value global, std::string_view package) const {
    const bool fits = global.kind == Kind::kGlobal && is_within(string(item(global, 0)), package);
    return fits ? string(item(global, 1)) : std::string_view();
  }
  /// The same for the class of an object, or the function that makes it.
  [[nodiscard]] std::string_view class_name(Value object, std::string_view package) const {
    return object.kind == Kind::kObject ? global_name(item(object, 0), package)
                                        : std::string_view();
  }
  /// The keys and values in turn of a dict, or of an object such as an OrderedDict.
  [[nodiscard]] std::span<const Value> pairs(Value value) const {
    if (value.kind == Kind::kObject) return items(value).subspan(kObjectHead);
    return value.kind == Kind::kDict ? items(value) : std::span<const Value>();
  }
  /// One of an object's first 16 attributes, or else a value of kind kOther.
  [[nodiscard]] Value attribute(Value object, std::string_view name) const;

 private:
  class Machine;

  Value root_;
  std::deque<std::string_view> strings_;
  std::deque<std::vector<Value>> nodes_;
  std::vector<Value> persistent_ids_;
};

}  // namespace bigtorch::detail
