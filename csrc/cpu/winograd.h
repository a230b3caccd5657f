// The transforms of Winograd's F(4x4, 3x3), on vectors of channels.
//
// For a 3x3 filter g and a 6x6 input tile d, the 4x4 output tile and the filter gradient are
//   y = A' [(G g G') * (B' d B)] A        dg = G' [(A dy A') * (B' d B)] G
// where ' is the transpose and * is elementwise. G and A evaluate a polynomial at the points 0, a,
// -a, b, -b and infinity, and B' holds the Lagrange basis of those points.
#pragma once

#include "cpu/vector_array.h"

namespace daod::DAOD_BACKEND {

constexpr int64_t kOutputTileSize = 4;
constexpr int64_t kInputTileSize = 6;
constexpr int64_t kFilterTaps = 9;

// These points halve the rounding error of the usual 1 and 2, and their powers are exact.
constexpr float kA = 0.625F;
constexpr float kB = 1.5F;
constexpr float kA2 = kA * kA;
constexpr float kB2 = kB * kB;

// G c for 3 values, A c for 4.
template <size_t kSize>
DAOD_INLINE VecArray<kInputTileSize> transform_1d(const VecArray<kSize>& c) {
  const FloatVec even_a = c[0] + kA2 * c[2];
  const FloatVec even_b = c[0] + kB2 * c[2];
  const FloatVec odd_a = kSize == kOutputTileSize ? c[1] + kA2 * c.back() : c[1];
  const FloatVec odd_b = kSize == kOutputTileSize ? c[1] + kB2 * c.back() : c[1];
  return {
      c[0],    even_a + kA * odd_a, even_a - kA * odd_a, even_b + kB * odd_b, even_b - kB * odd_b,
      c.back()};
}

// B' d.
DAOD_INLINE VecArray<kInputTileSize> transform_1d(const VecArray<kInputTileSize>& d) {
  constexpr float kScale0 = 1 / (kA2 * kB2);
  constexpr float kScaleA = 1 / (2 * kA2 * (kA2 - kB2));
  constexpr float kScaleB = 1 / (2 * kB2 * (kB2 - kA2));
  const FloatVec even_a = kScaleA * (d[4] - kB2 * d[2]);
  const FloatVec even_b = kScaleB * (d[4] - kA2 * d[2]);
  const FloatVec odd_a = d[3] - kB2 * d[1];
  const FloatVec odd_b = d[3] - kA2 * d[1];
  return {d[0] + kScale0 * (d[4] - (kA2 + kB2) * d[2]),
          even_a + (kScaleA * kA) * odd_a,
          even_a - (kScaleA * kA) * odd_a,
          even_b + (kScaleB * kB) * odd_b,
          even_b - (kScaleB * kB) * odd_b,
          d[5] + (kA2 * kB2) * d[1] - (kA2 + kB2) * d[3]};
}

// G' m for 3 values, A' m for 4.
template <size_t kSize>
DAOD_INLINE VecArray<kSize> inverse_transform_1d(const VecArray<kInputTileSize>& m) {
  const FloatVec even_a = m[1] + m[2];
  const FloatVec even_b = m[3] + m[4];
  const FloatVec odd_a = m[1] - m[2];
  const FloatVec odd_b = m[3] - m[4];
  const FloatVec first = m[0] + even_a + even_b;
  const FloatVec second = kA * odd_a + kB * odd_b;
  if constexpr (kSize == kOutputTileSize) {
    return {first, second, kA2 * even_a + kB2 * even_b,
            m[5] + (kA2 * kA) * odd_a + (kB2 * kB) * odd_b};
  } else {
    return {first, second, m[5] + kA2 * even_a + kB2 * even_b};
  }
}

// Writes the 36 elements of G g G', `stride` apart, where g is `scale` times the 9 taps, which
// are `tap_stride` apart.
DAOD_INLINE void transform_filter(const float* taps, int64_t tap_stride, float scale,
                                  float* destination, int64_t stride) {
  std::array<VecArray<kInputTileSize>, 3> columns;
#pragma GCC unroll 3
  for (int64_t j = 0; j < 3; ++j) {
    columns[j] =
        transform_1d(scale_vectors(load_vectors<3>(taps + j * tap_stride, 3 * tap_stride), scale));
  }
#pragma GCC unroll 6
  for (int64_t i = 0; i < kInputTileSize; ++i) {
    const VecArray<3> row{columns[0][i], columns[1][i], columns[2][i]};
    store_vectors(destination + i * kInputTileSize * stride, stride, transform_1d(row));
  }
}

// G' m G for a size of 3, A' m A for 4, from the 36 elements of m, `stride` apart.
template <size_t kSize>
DAOD_INLINE std::array<VecArray<kSize>, kSize> inverse_transform_2d(const float* source,
                                                                    int64_t stride) {
  std::array<VecArray<kSize>, kInputTileSize> columns;
#pragma GCC unroll 6
  for (int64_t j = 0; j < kInputTileSize; ++j) {
    columns[j] = inverse_transform_1d<kSize>(
        load_vectors<kInputTileSize>(source + j * stride, kInputTileSize * stride));
  }
  std::array<VecArray<kSize>, kSize> rows;
#pragma GCC unroll 4
  for (size_t i = 0; i < kSize; ++i) {
    rows[i] = inverse_transform_1d<kSize>(
        {columns[0][i], columns[1][i], columns[2][i], columns[3][i], columns[4][i], columns[5][i]});
  }
  return rows;
}

}  // namespace daod::DAOD_BACKEND
