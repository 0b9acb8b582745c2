#pragma once

// Decoding and products of packed rows on an NVIDIA GPU. They are built only with the CUDA toolkit.

#include "kernels/rows.h"

namespace bigtorch::detail::kernels {

/// The most rows of input that multiply_on_cuda takes.
inline constexpr std::int64_t kMostCudaRows = 16;

// Each enqueues its work on `stream`, a cudaStream_t of the current device. Each returns false if
// it launched nothing, so that the caller can do the work in another way. That happens on a GPU
// that this build has no code for, and for floats that are not aligned to 16 bytes.

/// Writes rows.count × rows.length values.
[[nodiscard]] bool decode_on_cuda(const BlockRows& rows, FloatType type, void* out, void* stream);

/// Writes input × rowsᵀ, summed in fp32. The input and the result have the same type.
[[nodiscard]] bool multiply_on_cuda(const BlockRows& rows, FloatType type, const void* input,
                                    std::int64_t input_rows, void* out, void* stream);

/// The same, for rows that are each aligned to 16 bytes.
[[nodiscard]] bool multiply_on_cuda(const HalfRows& rows, FloatType type, const void* input,
                                    std::int64_t input_rows, void* out, void* stream);

}  // namespace bigtorch::detail::kernels
