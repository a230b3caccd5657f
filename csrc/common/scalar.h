// Element types and scalar helpers shared by the CPU and CUDA kernels.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define DAOD_INLINE __host__ __device__ __forceinline__
#else
#define DAOD_INLINE inline __attribute__((always_inline))
#endif

namespace daod {

using c10::BFloat16;
using c10::Half;

enum class DType : uint8_t { kFloat, kDouble, kBFloat16, kHalf };

// The type of accumulators and box coordinates for features of type T.
template <typename T>
using AccType = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls `body` with a value of the C++ type of `dtype`.
template <typename Body>
void dispatch_dtype(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kFloat:
      return body(float{});
    case DType::kDouble:
      return body(double{});
    case DType::kBFloat16:
      return body(BFloat16{});
    case DType::kHalf:
      return body(Half{});
  }
}

// minimum and maximum accept scalars and SIMD vectors, and return `b` if either operand is NaN.
template <typename V>
DAOD_INLINE V minimum(V a, V b) {
  return a < b ? a : b;
}

template <typename V>
DAOD_INLINE V maximum(V a, V b) {
  return a > b ? a : b;
}

// Propagates NaN, as torch.relu does, so that a gradient scaler detects overflow.
template <typename V>
DAOD_INLINE V relu(V value) {
  return maximum(V{}, value);
}

// NaN becomes `low`, so the result is always safe to cast to an integer.
template <typename V>
DAOD_INLINE V clamp(V value, V low, V high) {
  return minimum(maximum(value, low), high);
}

DAOD_INLINE int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

}  // namespace daod
