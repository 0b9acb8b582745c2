// Highway compiles this file once for each target, by including it again.

#include "kernels/vector_kernels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <type_traits>
#include <utility>

// A group of 32 codes fills one or two vectors of 256 bits, so AVX-512 serves only for its
// registers and for VNNI, which multiplies and adds integers in one instruction.
#define HWY_DISABLED_TARGETS \
  ~(HWY_AVX3_DL | HWY_AVX2 | HWY_SSE4 | HWY_NEON | HWY_EMU128 | HWY_SCALAR)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/vector_kernels.cpp"
#include <hwy/foreach_target.h>
// This must follow foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace bigtorch::detail::kernels::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128

const VectorKernels* kernels_of_target() { return nullptr; }

#else

constexpr int kMostLanes = 8;
#include "kernels/vectors.inc"
// These use the file above.
#include "kernels/vector_input.inc"
#include "kernels/vector_panel.inc"
#include "kernels/vector_rows.inc"

const VectorKernels* kernels_of_target() {
  static const VectorKernels kernels{
      .lanes = kLanes,
      // Pairs of 16-bit products do twice the work of fp32 ones. Without VNNI, AVX-512 makes up for
      // that by its width.
      .beats_blas = HWY_TARGET == HWY_AVX3_DL ||
                    (HWY_TARGET == HWY_AVX2 && (hwy::SupportedTargets() & HWY_AVX3) == 0),
      .for_block_type = kernels_for_block_type,
      .measure = measure,
      .round_spans = round_spans,
      .put_evens_first = put_evens_first,
      .expand = expand,
      .multiply_panel = multiply_panel};
  return &kernels;
}

#endif

}  // namespace
}  // namespace bigtorch::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bigtorch::detail::kernels {

HWY_EXPORT(kernels_of_target);

const VectorKernels* vector_kernels() { return HWY_DYNAMIC_DISPATCH(kernels_of_target)(); }

}  // namespace bigtorch::detail::kernels
#endif
