#pragma once

#include <c10/core/ScalarType.h>

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "bigtorch/error.h"

namespace bigtorch {
namespace detail {

/// How each format spells a dtype. Empty where it has no spelling.
struct DtypeNames {
  c10::ScalarType dtype;
  std::string_view python;
  std::string_view safetensors;
  std::string_view storage;
};

inline constexpr auto kDtypeNames = std::to_array<DtypeNames>({
    {c10::kFloat, "float32", "F32", "FloatStorage"},
    {c10::kBFloat16, "bfloat16", "BF16", "BFloat16Storage"},
    {c10::kHalf, "float16", "F16", "HalfStorage"},
    {c10::kDouble, "float64", "F64", "DoubleStorage"},
    {c10::kLong, "int64", "I64", "LongStorage"},
    {c10::kInt, "int32", "I32", "IntStorage"},
    {c10::kShort, "int16", "I16", "ShortStorage"},
    {c10::kChar, "int8", "I8", "CharStorage"},
    {c10::kByte, "uint8", "U8", "ByteStorage"},
    {c10::kBool, "bool", "BOOL", "BoolStorage"},
    {c10::kUInt16, "uint16", "U16", ""},
    {c10::kUInt32, "uint32", "U32", ""},
    {c10::kUInt64, "uint64", "U64", ""},
    {c10::kComplexFloat, "complex64", "C64", "ComplexFloatStorage"},
    {c10::kComplexDouble, "complex128", "", "ComplexDoubleStorage"},
    {c10::kComplexHalf, "complex32", "", ""},
    {c10::kFloat8_e4m3fn, "float8_e4m3fn", "F8_E4M3", ""},
    {c10::kFloat8_e5m2, "float8_e5m2", "F8_E5M2", ""},
    {c10::kFloat8_e4m3fnuz, "float8_e4m3fnuz", "F8_E4M3FNUZ", ""},
    {c10::kFloat8_e5m2fnuz, "float8_e5m2fnuz", "F8_E5M2FNUZ", ""},
    {c10::kFloat8_e8m0fnu, "float8_e8m0fnu", "F8_E8M0", ""},
    {c10::kFloat4_e2m1fn_x2, "float4_e2m1fn_x2", "F4", ""},
});

using Spelling = std::string_view DtypeNames::*;

[[nodiscard]] inline std::optional<c10::ScalarType> find_dtype(Spelling spelling,
                                                               std::string_view name) {
  for (const auto& names : kDtypeNames) {
    if (!name.empty() && names.*spelling == name) return names.dtype;
  }
  return std::nullopt;
}

[[nodiscard]] inline std::string_view spell_dtype(Spelling spelling, c10::ScalarType dtype) {
  for (const auto& names : kDtypeNames) {
    if (names.dtype == dtype) return names.*spelling;
  }
  return {};
}

}  // namespace detail

/// Returns Python's name for the dtype, such as "bfloat16".
[[nodiscard]] inline std::string dtype_name(c10::ScalarType dtype) {
  const auto name = detail::spell_dtype(&detail::DtypeNames::python, dtype);
  return name.empty() ? c10::toString(dtype) : std::string(name);
}

/// Reads a dtype's name, such as "float32", "torch.float32", "fp32", "fp16" or "bf16". Throws Error
/// for other text.
[[nodiscard]] inline c10::ScalarType parse_dtype(std::string_view name) {
  if (name.starts_with("torch.")) name.remove_prefix(6);
  if (name == "fp32" || name == "float") return c10::kFloat;
  if (name == "fp16" || name == "half") return c10::kHalf;
  if (name == "bf16") return c10::kBFloat16;
  if (const auto dtype = detail::find_dtype(&detail::DtypeNames::python, name)) return *dtype;
  detail::fail("'", name, "' is not a dtype: use a name such as float32, bfloat16 or float16");
}

/// The bytes that one element really takes. An fp4 element is a packed pair, in one byte.
[[nodiscard]] inline std::int64_t dtype_byte_size(c10::ScalarType dtype) {
  return static_cast<std::int64_t>(c10::elementSize(dtype));
}

}  // namespace bigtorch
