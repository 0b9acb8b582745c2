// Chooses the vector loops for ScaledRows. Highway compiles this file once for each target, by
// including it again.

#include <array>
#include <cmath>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "kernels/activations.h"
#include "kernels/magnitude.h"
#include "kernels/scaled.h"

// As in vector_kernels.cpp.
#define HWY_DISABLED_TARGETS \
  ~(HWY_AVX3_DL | HWY_AVX2 | HWY_SSE4 | HWY_NEON | HWY_EMU128 | HWY_SCALAR)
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
std::int64_t widen_vectors(const std::uint16_t* /*halves*/, std::int64_t /*count*/,
                           float* /*out*/) {
  return 0;
}
#else
constexpr int kMostLanes = 8;
#include "kernels/vectors.inc"
// Each uses those above it.
#include "kernels/scaled_codes.inc"
#include "kernels/scaled_loops.inc"
#include "kernels/scaled_order.inc"

template <class Codes>
ScaledLoops float_loops() {
  return {multiply_floats<Codes>, 2, VectorDecoder<Codes>::make};
}

template <class Pairs, class Codes>
ScaledLoops pair_loops() {
  return {multiply_pairs<Pairs>, Activations::kMostUntiled, VectorDecoder<Codes>::make};
}

/// The loops of the first of these kinds of bytes that has the table's numbers.
template <class Codes, class... Others>
ScaledLoops byte_loops(const ScaledRows& rows) {
  if (decodes_as<Codes>(rows)) return float_loops<Codes>();
  if constexpr (sizeof...(Others) > 0) return byte_loops<Others...>(rows);
  return {};
}

ScaledLoops loops_for(const ScaledRows& rows) {
  if (rows.count == 0 || rows.length == 0) return {};
  const bool integers = are_integers(rows) && !rows.high_nibble_first;
  // The other way decodes such groups without vectors, which costs as much as many passes do.
  if (span_of(rows) == 1) return integers ? ScaledLoops{multiply_out_of_order, 16} : ScaledLoops();
  if (rows.bits == 8) {
    return byte_loops<ByteCodes<std::uint8_t>, ByteCodes<std::int8_t>, Fp8Codes<Fp8::kE4m3>,
                      Fp8Codes<Fp8::kE5m2>, Fp8Codes<Fp8::kE4m3Fnuz>, Fp8Codes<Fp8::kE5m2Fnuz> >(
        rows);
  }
  if (integers && rows.bits == 4) return pair_loops<IntegerNibblePairs, IntegerCodes<false> >();
  if (integers)
    return rows.bits < 4 ? float_loops<IntegerCodes<true> >() : float_loops<IntegerCodes<false> >();
  if (rows.bits == 4 && NibbleTable::suits(rows)) return pair_loops<NibblePairs, NibbleCodes>();
  return {};
}

/// Returns how many of the numbers fill whole vectors.
std::int64_t widen_vectors(const std::uint16_t* halves, std::int64_t count, float* out) {
  std::int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const auto bits = hn::LoadU(hn::Rebind<std::uint16_t, Floats>(), halves + i);
    hn::StoreU(widened(hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits)), Floats(), out + i);
  }
  return i;
}
#endif

}  // namespace
}  // namespace bigtorch::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bigtorch::detail::kernels {

HWY_EXPORT(loops_for);
HWY_EXPORT(widen_vectors);

void widen_halves(const std::uint16_t* halves, std::int64_t count, float* out) {
  for (std::int64_t i = HWY_DYNAMIC_DISPATCH(widen_vectors)(halves, count, out); i < count; ++i)
    out[i] = float_from_half(halves[i]);
}

ScaledLoops scaled_loops(const ScaledRows& rows) { return HWY_DYNAMIC_DISPATCH(loops_for)(rows); }

}  // namespace bigtorch::detail::kernels
#endif
