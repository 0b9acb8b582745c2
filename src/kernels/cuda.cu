#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include "kernels/cuda.h"

namespace bigtorch::detail::kernels {
namespace {

constexpr int kWarp = 32;
constexpr int kWarpsInBlock = 4;

// The type of the floats is a run-time argument, which keeps the number of kernels to compile
// small. Every thread takes the same branch.

/// Reads eight floats from element `at`, which is a multiple of eight.
__device__ __forceinline__ void load_eight(const void* data, FloatType type, std::int64_t at,
                                           float* values) {
  if (type == FloatType::kFloat) {
    const float4* words = static_cast<const float4*>(data) + at / 4;
    const float4 both[] = {words[0], words[1]};
    std::memcpy(values, both, sizeof both);
    return;
  }
  const uint4 words = static_cast<const uint4*>(data)[at / 8];
  std::uint16_t bits[8];
  std::memcpy(bits, &words, sizeof bits);
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    values[j] = type == FloatType::kHalf ? __half2float(__ushort_as_half(bits[j]))
                                         : __bfloat162float(__ushort_as_bfloat16(bits[j]));
  }
}

__device__ __forceinline__ std::uint16_t narrowed(float value, FloatType type) {
  return type == FloatType::kHalf ? __half_as_ushort(__float2half_rn(value))
                                  : __bfloat16_as_ushort(__float2bfloat16_rn(value));
}

__device__ __forceinline__ void store_eight(const float* values, FloatType type, std::int64_t at,
                                            void* data) {
  if (type == FloatType::kFloat) {
    float4* words = static_cast<float4*>(data) + at / 4;
    words[0] = {values[0], values[1], values[2], values[3]};
    words[1] = {values[4], values[5], values[6], values[7]};
    return;
  }
  std::uint16_t bits[8];
#pragma unroll
  for (int j = 0; j < 8; ++j) bits[j] = narrowed(values[j], type);
  uint4 words;
  std::memcpy(&words, bits, sizeof bits);
  static_cast<uint4*>(data)[at / 8] = words;
}

__device__ __forceinline__ std::int64_t row_of_warp() {
  return std::int64_t{blockIdx.x} * kWarpsInBlock + threadIdx.y;
}

/// One row of a weight, which gives its values eight at a time.
template <class Layout>
struct BlockRow {
  using Rows = BlockRows;
  const std::uint8_t* data;

  __device__ BlockRow(const Rows& rows, std::int64_t row) : data(rows.row<Layout>(row)) {}
  __device__ void read(unsigned first, float* values) const {
    decode_eight<Layout>(data, first, values);
  }
  static bool is_aligned(const Rows& rows) {
    return Layout::kBytes % 2 != 0 || reinterpret_cast<std::uintptr_t>(rows.data) % 2 == 0;
  }
};

struct HalfRow {
  using Rows = HalfRows;
  const std::uint16_t* data;
  FloatType type;

  __device__ HalfRow(const Rows& rows, std::int64_t row)
      : data(rows.data + row * rows.length), type(rows.type) {}
  __device__ void read(unsigned first, float* values) const {
    load_eight(data, type, first, values);
  }
  static bool is_aligned(const Rows& rows) {
    return rows.length % 8 == 0 && reinterpret_cast<std::uintptr_t>(rows.data) % 16 == 0;
  }
};

// In both kernels a warp takes a row, and its lanes take neighbouring runs of eight values, so that
// their reads coalesce.

template <class Row>
__global__ void decode_rows(typename Row::Rows rows, FloatType type, void* out) {
  const std::int64_t row = row_of_warp();
  if (row >= rows.count) return;
  const Row own(rows, row);
  for (unsigned first = 8 * threadIdx.x; first < rows.length; first += 8 * kWarp) {
    float values[8];
    own.read(first, values);
    store_eight(values, type, row * rows.length + first, out);
  }
}

/// Multiplies by up to kInputs rows of the input. blockIdx.y says which.
template <class Row, int kInputs>
__global__ void multiply_rows(typename Row::Rows rows, FloatType type, const void* input,
                              std::int64_t input_rows, void* out) {
  const std::int64_t row = row_of_warp();
  if (row >= rows.count) return;
  const Row own(rows, row);
  const std::int64_t first_input = std::int64_t{blockIdx.y} * kInputs;
  float sums[kInputs] = {};
#pragma unroll(kInputs == 1 ? 2 : 1)
  for (unsigned first = 8 * threadIdx.x; first < rows.length; first += 8 * kWarp) {
    float weights[8];
    own.read(first, weights);
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      if (first_input + i >= input_rows) break;
      float values[8];
      load_eight(input, type, (first_input + i) * rows.length + first, values);
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[i] = fmaf(weights[j], values[j], sums[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < kInputs; ++i) {
    for (int step = kWarp / 2; step > 0; step /= 2) sums[i] += __shfl_down_sync(~0U, sums[i], step);
    if (threadIdx.x != 0 || first_input + i >= input_rows) continue;
    const std::int64_t at = (first_input + i) * rows.count + row;
    if (type == FloatType::kFloat) {
      static_cast<float*>(out)[at] = sums[i];
    } else {
      static_cast<std::uint16_t*>(out)[at] = narrowed(sums[i], type);
    }
  }
}

/// `floats` is what the kernel reads or writes 16 bytes at a time.
template <class Row, class Rows, class... Arguments>
bool launch(void (*kernel)(Rows, Arguments...), unsigned passes, const void* floats, void* stream,
            Rows rows, Arguments... arguments) {
  const bool aligned = reinterpret_cast<std::uintptr_t>(floats) % 16 == 0 && Row::is_aligned(rows);
  if (!aligned || rows.count == 0 || rows.count > INT32_MAX || rows.length > INT32_MAX)
    return false;
  const dim3 grid((rows.count + kWarpsInBlock - 1) / kWarpsInBlock, passes);
  void* pointers[] = {&rows, &arguments...};
  if (cudaLaunchKernel(reinterpret_cast<const void*>(kernel), grid, dim3(kWarp, kWarpsInBlock),
                       pointers, 0, static_cast<cudaStream_t>(stream)) == cudaSuccess) {
    return true;
  }
  // A failure also sets the thread's last error, which LibTorch would blame on its next launch.
  (void)cudaGetLastError();
  return false;
}

template <class Row>
bool launch_product(const typename Row::Rows& rows, FloatType type, const void* input,
                    std::int64_t input_rows, void* out, void* stream) {
  constexpr int kInputs = 8;
  if (input_rows == 0 || input_rows > kMostCudaRows) return false;
  const auto kernel = input_rows == 1 ? multiply_rows<Row, 1> : multiply_rows<Row, kInputs>;
  return launch<Row>(kernel, (input_rows + kInputs - 1) / kInputs, input, stream, rows, type, input,
                     input_rows, out);
}

}  // namespace

bool decode_on_cuda(const BlockRows& rows, FloatType type, void* out, void* stream) {
  bool launched = false;
  with_layout(rows.type, [&](auto layout) {
    using Row = BlockRow<decltype(layout)>;
    launched = launch<Row>(decode_rows<Row>, 1, out, stream, rows, type, out);
  });
  return launched;
}

bool multiply_on_cuda(const BlockRows& rows, FloatType type, const void* input,
                      std::int64_t input_rows, void* out, void* stream) {
  bool launched = false;
  with_layout(rows.type, [&](auto layout) {
    launched =
        launch_product<BlockRow<decltype(layout)>>(rows, type, input, input_rows, out, stream);
  });
  return launched;
}

bool multiply_on_cuda(const HalfRows& rows, FloatType type, const void* input,
                      std::int64_t input_rows, void* out, void* stream) {
  return launch_product<HalfRow>(rows, type, input, input_rows, out, stream);
}

}  // namespace bigtorch::detail::kernels
