#include "exported/operands.h"

#include <ATen/ScalarOps.h>

#include <limits>
#include <map>

#include "formats/pytorch/pt2.h"

namespace bigtorch::detail {
namespace {

using nlohmann::json;

const json::object_t::value_type& only_member(const json& object) {
  if (!object.is_object() || object.size() != 1) fail("an argument is not an object of one member");
  return *object.get_ref<const json::object_t&>().begin();
}

/// JSON has no numbers for infinities and NaN, so the schema writes words.
double json_real(const json& value) {
  if (!value.is_string()) return value.get<double>();
  if (value == "NaN") return std::numeric_limits<double>::quiet_NaN();
  if (value != "Infinity" && value != "-Infinity") fail("a float is neither a number nor NaN");
  return std::numeric_limits<double>::infinity() * (value == "Infinity" ? 1 : -1);
}

/// The schema counts the members of an enum from 1.
template <class Enum>
c10::IValue numbered_from_one(const json& number, std::initializer_list<Enum> members) {
  const auto index = json_int(number);
  if (index < 1 || index > std::ssize(members)) fail("a layout has the unknown number ", index);
  return members.begin()[index - 1];
}

c10::IValue json_constant(const json& argument) {
  const auto [tag, value] = Tagged(argument);
  if (tag == "as_none") return {};
  if (tag == "as_int") return json_int(value);
  if (tag == "as_float") return json_real(value);
  if (tag == "as_bool") return value.get<bool>();
  if (tag == "as_string") return value.get<std::string>();
  if (tag == "as_complex")
    return c10::complex<double>(json_real(value.at("real")), json_real(value.at("imag")));
  if (tag.starts_with("as_sym_") || tag == "as_optional_tensor") return json_constant(value);
  if (tag == "as_layout") {
    return numbered_from_one(value, {at::kSparse, at::kSparseCsr, at::kSparseCsc, at::kSparseBsr,
                                     at::kSparseBsc, at::kMkldnn, at::kStrided});
  }
  if (tag == "as_memory_format") {
    using enum at::MemoryFormat;
    return numbered_from_one(value, {Contiguous, ChannelsLast, ChannelsLast3d, Preserve});
  }
  if (tag == "as_custom_obj") fail("it takes a custom object, which is a pickle and is never run");
  fail("it has an argument of the unknown kind '", tag, "'");
}

bool is_number_type(c10::TypeKind kind) {
  using enum c10::TypeKind;
  return kind == IntType || kind == FloatType || kind == BoolType || kind == NumberType ||
         kind == ComplexType || kind == SymIntType || kind == SymFloatType || kind == SymBoolType;
}

/// Nothing, if Python would not convert the constant to that type.
std::optional<c10::IValue> constant_as(const c10::IValue& value, c10::TypeKind kind) {
  using enum c10::TypeKind;
  const bool is_whole = value.isInt() || value.isBool();
  if (kind == TensorType && value.isNone()) return at::Tensor();
  if (kind == TensorType && value.isScalar()) return number_as_tensor(value);
  if ((kind == FloatType || kind == SymFloatType) && (is_whole || value.isDouble()))
    return real_of(value);
  if ((kind == IntType || kind == SymIntType) && is_whole) return value.toScalar().toLong();
  if ((kind == BoolType || kind == SymBoolType) && is_whole) return is_true(value);
  const bool fits = ((kind == NumberType || kind == ComplexType) && value.isScalar()) ||
                    (kind == StringType && value.isString()) ||
                    (kind == DeviceObjType && value.isDevice()) || kind == AnyType;
  return fits ? std::optional(value) : std::nullopt;
}

Operand list_operand(std::vector<Operand> items, const c10::TypePtr& element) {
  const bool is_symbolic = element->kind() == c10::TypeKind::SymIntType;
  c10::impl::GenericList list(is_symbolic ? c10::TypePtr(c10::IntType::get()) : element);
  const auto is_constant = [](const Operand& item) {
    return item.kind == Operand::Kind::kConstant;
  };
  if (!std::all_of(items.begin(), items.end(), is_constant))
    return {.kind = Operand::Kind::kList, .constant = list, .items = std::move(items)};
  for (const Operand& item : items) list.push_back(item.constant);
  return {.constant = list};
}

}  // namespace

at::Tensor number_as_tensor(const c10::IValue& number) {
  if (!number.isScalar()) fail("a ", number.tagKind(), " stands in the place of a tensor");
  return at::native::wrapped_scalar_tensor(number.toScalar());
}

Tagged::Tagged(const json& object)
    : tag(only_member(object).first), value(only_member(object).second) {}

const std::string* value_name(const json& argument) {
  const auto [tag, value] = Tagged(argument);
  if (tag == "as_name") return &value.get_ref<const std::string&>();
  if (tag == "as_tensor") return &value.at("name").get_ref<const std::string&>();
  const bool is_union = tag == "as_sym_int" || tag == "as_sym_float" || tag == "as_sym_bool" ||
                        tag == "as_optional_tensor";
  return is_union ? value_name(value) : nullptr;
}

std::optional<std::vector<json>> list_items(const json& argument) {
  static const std::map<std::string_view, const char*> kListsOfLists{
      {"as_nested_tensors", "as_tensors"},
      {"as_int_lists", "as_ints"},
      {"as_float_lists", "as_floats"}};
  const auto [tag, value] = Tagged(argument);
  if (!value.is_array() || tag.empty()) return std::nullopt;
  const auto nested = kListsOfLists.find(tag);
  const std::string item_tag =
      nested != kListsOfLists.end() ? nested->second : tag.substr(0, tag.size() - 1);
  std::vector<json> items(value.size());
  for (std::size_t i = 0; i < items.size(); ++i) items[i][item_tag] = value[i];
  return items;
}

Operand GraphScope::operand(const json& argument) const {
  if (const std::string* name = value_name(argument)) {
    const auto found = slots.find(*name);
    if (found == slots.end()) fail("the value '", *name, "' is used before it is defined");
    return {.kind = Operand::Kind::kSlot, .slot = found->second};
  }
  const auto [tag, value] = Tagged(argument);
  if (tag == "as_scalar_type") return {.kind = Operand::Kind::kDtype, .constant = pt2_dtype(value)};
  if (tag != "as_device") return {.constant = json_constant(argument)};
  // A program from a GPU may keep some values on the CPU on purpose.
  if (value.at("type") == "cpu" && device != "cpu") return {.constant = c10::Device(c10::kCPU)};
  return {.kind = Operand::Kind::kDevice};
}

Operand GraphScope::operand(const json& argument, c10::TypePtr type,
                            std::optional<std::int32_t> length) const {
  using enum c10::TypeKind;
  const auto list = list_items(argument);
  Operand result = list ? Operand() : operand(argument);
  if (const auto* optional = type->castRaw<c10::OptionalType>()) {
    if (!list && result.kind == Operand::Kind::kConstant && result.constant.isNone()) return result;
    type = optional->getElementType();
  }
  const c10::TypeKind kind = type->kind();
  if (kind == ListType && (list || length)) {
    const c10::TypePtr element = type->containedType(0);
    std::vector<Operand> items;
    for (const json& item : list.value_or(std::vector<json>(length.value_or(0), argument)))
      items.push_back(operand(item, element));
    return list_operand(std::move(items), element);
  }
  bool fits = !list;
  if (result.kind == Operand::Kind::kSlot) {
    const bool is_tensor =
        argument.contains("as_tensor") || argument.contains("as_optional_tensor");
    if (!is_tensor && kind == TensorType) result.kind = Operand::Kind::kSlotAsTensor;
    if (!is_tensor && kind == FloatType) result.kind = Operand::Kind::kSlotAsFloat;
    fits = kind == TensorType || (!is_tensor && is_number_type(kind));
  } else if (result.kind != Operand::Kind::kConstant) {
    fits = kind == (result.kind == Operand::Kind::kDevice ? DeviceObjType : IntType);
  } else if (const auto converted = constant_as(result.constant, kind)) {
    result.constant = *converted;
  } else {
    fits = false;
  }
  if (!fits) fail("it has '", Tagged(argument).tag, "' in the place of a ", type->repr_str());
  return result;
}

std::vector<Operand> GraphScope::operands(const json& inputs,
                                          const c10::FunctionSchema& schema) const {
  std::vector<const json*> given(schema.arguments().size());
  for (const json& input : inputs) {
    const auto& name = input.at("name").get_ref<const std::string&>();
    const auto index = schema.argumentIndexWithName(name);
    if (!index) fail("it has the argument '", name, "', which this LibTorch does not know");
    given[*index] = &input.at("arg");
  }
  std::vector<Operand> result;
  for (const c10::Argument& formal : schema.arguments()) {
    const json* argument = given[result.size()];
    const std::optional<c10::IValue>& otherwise = formal.default_value();
    if (argument != nullptr) {
      result.push_back(operand(*argument, formal.type(), formal.N()));
    } else if (otherwise) {
      result.push_back({.constant = *otherwise});
    } else {
      fail("it lacks the argument '", formal.name(), "'");
    }
  }
  return result;
}

}  // namespace bigtorch::detail
