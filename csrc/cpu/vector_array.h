// Short arrays of SIMD vectors, intended to stay in registers.
#pragma once

#include <array>
#include <utility>

#include "cpu/vector.h"

namespace daod::DAOD_BACKEND {

template <size_t kSize>
using VecArray = std::array<FloatVec, kSize>;

template <int64_t kSize, typename T>
DAOD_INLINE VecArray<kSize> load_vectors(const T* source, int64_t stride) {
  VecArray<kSize> vectors;
#pragma GCC unroll 16
  for (int64_t i = 0; i < kSize; ++i) vectors[i] = load<FloatVec>(source + i * stride);
  return vectors;
}

template <size_t kSize>
DAOD_INLINE void store_vectors(float* destination, int64_t stride, const VecArray<kSize>& vectors) {
#pragma GCC unroll 16
  for (int64_t i = 0; i < int64_t{kSize}; ++i) store(destination + i * stride, vectors[i]);
}

template <size_t kSize>
DAOD_INLINE VecArray<kSize> scale_vectors(VecArray<kSize> vectors, float factor) {
#pragma GCC unroll 16
  for (FloatVec& value : vectors) value *= factor;
  return vectors;
}

// Transposes a square block with one vector per row, by swapping each bit of the row index with the
// same bit of the lane index.
template <size_t kBit = 1, size_t kSize, size_t... kLane>
DAOD_INLINE void transpose(VecArray<kSize>& rows, std::index_sequence<kLane...> lanes) {
  if constexpr (kBit < kSize) {
#pragma GCC unroll 16
    for (size_t i = 0; i < kSize; ++i) {
      if ((i & kBit) != 0) continue;
      const FloatVec a = rows[i];
      const FloatVec b = rows[i + kBit];
#ifdef __clang__
      rows[i] =
          __builtin_shufflevector(a, b, ((kLane & kBit) == 0 ? kLane : kLane - kBit + kSize)...);
      rows[i + kBit] =
          __builtin_shufflevector(a, b, ((kLane & kBit) == 0 ? kLane + kBit : kLane + kSize)...);
#else
      rows[i] = __builtin_shuffle(
          a, b, UInt32Vec{((kLane & kBit) == 0 ? kLane : kLane - kBit + kSize)...});
      rows[i + kBit] = __builtin_shuffle(
          a, b, UInt32Vec{((kLane & kBit) == 0 ? kLane + kBit : kLane + kSize)...});
#endif
    }
    transpose<2 * kBit>(rows, lanes);
  }
}

}  // namespace daod::DAOD_BACKEND
