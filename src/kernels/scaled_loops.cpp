// Chooses the vector loops for ScaledRows. Highway compiles this file once for each target, by
// including it again.

#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <type_traits>
#include <vector>

#include "kernels/activations.h"
#include "kernels/magnitude.h"
#include "kernels/scaled.h"

// As in vector_kernels.cpp.
#define HWY_DISABLED_TARGETS ~(HWY_AVX2 | HWY_SSE4 | HWY_NEON | HWY_EMU128 | HWY_SCALAR)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/scaled_loops.cpp"
#include <hwy/foreach_target.h>
// This must follow foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace bigtorch::detail::kernels::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
ScaledLoops loops_for(const ScaledRows& /*rows*/) { return {}; }
#else
#include "kernels/vectors.inc"
// Each uses those above it.
#include "kernels/scaled_codes.inc"
#include "kernels/scaled_loops.inc"
#include "kernels/scaled_order.inc"

ScaledLoops loops_out_of_order(const ScaledRows& rows) {
  if (rows.bits == 2) return {multiply_out_of_order<2>};
  if (rows.bits == 3) return {multiply_out_of_order<3>};
  if (rows.bits == 4) return {multiply_out_of_order<4>};
  if (rows.bits == 8) return {multiply_out_of_order<8>};
  return {};
}

template <class Codes, class Pairs = void>
ScaledLoops loops_of(const ScaledRows& rows) {
  if (rows.blocks.columns % 16 != 0) return {};
  if (rows.blocks.columns % 32 != 0)
    return {multiply_floats<Codes, 16>, VectorDecoder<Codes>::make};
  if constexpr (std::is_void_v<Pairs>) {
    return {multiply_floats<Codes, 32>, VectorDecoder<Codes>::make};
  } else {
    return {multiply_pairs<Pairs>, VectorDecoder<Codes>::make};
  }
}

ScaledLoops loops_for(const ScaledRows& rows) {
  if (rows.count == 0 || rows.length == 0 || rows.length % kStep != 0) return {};
  const bool integers = are_integers(rows) && !rows.high_nibble_first;
  if (rows.groups != nullptr) return integers ? loops_out_of_order(rows) : ScaledLoops();
  if (integers && rows.bits == 4) return loops_of<IntegerCodes, IntegerNibblePairs>(rows);
  if (integers && rows.bits == 8) return loops_of<ByteCodes<std::uint8_t> >(rows);
  if (integers) return loops_of<IntegerCodes>(rows);
  if (rows.bits == 4 && NibbleTable::suits(rows)) return loops_of<NibbleCodes, NibblePairs>(rows);
  if (rows.bits != 8) return {};
  if (decodes_as<Fp8Codes<true> >(rows)) return loops_of<Fp8Codes<true> >(rows);
  if (decodes_as<Fp8Codes<false> >(rows)) return loops_of<Fp8Codes<false> >(rows);
  if (decodes_as<ByteCodes<std::int8_t> >(rows)) return loops_of<ByteCodes<std::int8_t> >(rows);
  return {};
}
#endif

}  // namespace
}  // namespace bigtorch::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bigtorch::detail::kernels {

HWY_EXPORT(loops_for);

ScaledLoops scaled_loops(const ScaledRows& rows) { return HWY_DYNAMIC_DISPATCH(loops_for)(rows); }

}  // namespace bigtorch::detail::kernels
#endif
