// SIMD vectors of DAOD_VECTOR_BYTES bytes, built on the GCC and Clang vector extensions.
//
// The helpers also accept a scalar V, so one loop body handles the vectorised part and the tail.
#pragma once

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include <bit>
#include <cstring>

#include "common/box.h"

#define DAOD_ALWAYS_INLINE __attribute__((always_inline))

namespace daod::DAOD_BACKEND {

constexpr int kVectorBytes = DAOD_VECTOR_BYTES;

using FloatVec = float __attribute__((vector_size(kVectorBytes)));
using DoubleVec = double __attribute__((vector_size(kVectorBytes)));
using IntVec = int32_t __attribute__((vector_size(kVectorBytes)));
using UInt32Vec = uint32_t __attribute__((vector_size(kVectorBytes)));
using UInt16Vec = uint16_t __attribute__((vector_size(kVectorBytes / 2)));

template <typename AccT>
using VecType = std::conditional_t<std::is_same_v<AccT, double>, DoubleVec, FloatVec>;

template <typename AccT>
constexpr int64_t kLanes = kVectorBytes / sizeof(AccT);

template <typename V, typename AccT>
DAOD_INLINE V broadcast(AccT value) {
  return value - V{};
}

DAOD_INLINE BasicBox<FloatVec> broadcast(const Box& box) {
  return {broadcast<FloatVec>(box.x1), broadcast<FloatVec>(box.y1), broadcast<FloatVec>(box.x2),
          broadcast<FloatVec>(box.y2)};
}

DAOD_INLINE void set_lane(BasicBox<FloatVec>& boxes, int64_t lane, const Box& box) {
  boxes.x1[lane] = box.x1;
  boxes.y1[lane] = box.y1;
  boxes.x2[lane] = box.x2;
  boxes.y2[lane] = box.y2;
}

template <typename V>
DAOD_INLINE V load_bytes(const void* source) {
  V value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

DAOD_INLINE FloatVec convert_to_float(const BFloat16* source) {
#if defined(__AVX512F__)
  const auto words =
      std::bit_cast<UInt32Vec>(_mm512_maskz_cvtepu16_epi32(0xffff, load_bytes<__m256i>(source)));
#elif DAOD_VECTOR_BYTES == 32
  const auto words = std::bit_cast<UInt32Vec>(_mm256_cvtepu16_epi32(load_bytes<__m128i>(source)));
#else
  const auto words = __builtin_convertvector(load_bytes<UInt16Vec>(source), UInt32Vec);
#endif
  return std::bit_cast<FloatVec>(words << 16);
}

DAOD_INLINE FloatVec convert_to_float(const Half* source) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load_bytes<__m256i>(source));
#elif DAOD_VECTOR_BYTES == 32
  return _mm256_cvtph_ps(load_bytes<__m128i>(source));
#else
  FloatVec value{};
  for (int lane = 0; lane < kLanes<float>; ++lane) value[lane] = source[lane];
  return value;
#endif
}

// The conversions to 16 bits round to nearest, ties to even.
DAOD_INLINE UInt32Vec round_to_bfloat16_bits(FloatVec value) {
  const auto bits = std::bit_cast<UInt32Vec>(value);
  const UInt32Vec rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  const IntVec is_nan = std::bit_cast<IntVec>(bits & 0x7fffffff) > 0x7f800000;
  return is_nan ? UInt32Vec{} + 0x7fc0 : rounded;
}

DAOD_INLINE UInt16Vec convert_to_16bit(FloatVec value, BFloat16 /*type*/) {
  return __builtin_convertvector(round_to_bfloat16_bits(value), UInt16Vec);
}

DAOD_INLINE UInt16Vec convert_to_16bit(FloatVec value, Half /*type*/) {
#if defined(__AVX512F__)
  return std::bit_cast<UInt16Vec>(_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
#elif DAOD_VECTOR_BYTES == 32
  return std::bit_cast<UInt16Vec>(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#else
  UInt16Vec bits{};
  for (int lane = 0; lane < kLanes<float>; ++lane) bits[lane] = Half(value[lane]).x;
  return bits;
#endif
}

template <typename V, typename T>
DAOD_INLINE V load(const T* source) {
  if constexpr (std::is_arithmetic_v<V>) {
    return static_cast<V>(*source);
  } else if constexpr (std::is_arithmetic_v<T>) {
    return load_bytes<V>(source);
  } else {
    return convert_to_float(source);
  }
}

template <typename T, typename V>
DAOD_INLINE void store(T* destination, V value) {
  if constexpr (std::is_arithmetic_v<V>) {
    *destination = static_cast<T>(value);
  } else if constexpr (std::is_arithmetic_v<T>) {
    std::memcpy(destination, &value, sizeof value);
  } else {
    const UInt16Vec bits = convert_to_16bit(value, T{});
    std::memcpy(static_cast<void*>(destination), &bits, sizeof bits);
  }
}

template <typename T>
DAOD_INLINE void fill_zeros(T* destination, int64_t count) {
  if (count > 0) std::memset(static_cast<void*>(destination), 0, count * sizeof(T));
}

// a * b + c. The FMA is explicit because the build disables contraction (see box.h).
template <typename V>
DAOD_INLINE V multiply_add(V a, V b, V c) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, FloatVec>) return _mm512_fmadd_ps(a, b, c);
#elif DAOD_VECTOR_BYTES == 32
  if constexpr (std::is_same_v<V, FloatVec>) return _mm256_fmadd_ps(a, b, c);
#endif
  return a * b + c;
}

// Bit i is set where lane i of a comparison is true.
DAOD_INLINE uint32_t to_bitmask(IntVec mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(std::bit_cast<__m512i>(mask));
#elif DAOD_VECTOR_BYTES == 32
  return _mm256_movemask_ps(std::bit_cast<__m256>(mask));
#elif DAOD_VECTOR_BYTES == 16 && defined(__SSE2__)
  return _mm_movemask_ps(std::bit_cast<__m128>(mask));
#else
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes<float>; ++lane) bits |= (mask[lane] & 1U) << lane;
  return bits;
#endif
}

template <typename V>
DAOD_INLINE auto sum_lanes(V value) {
  if constexpr (std::is_arithmetic_v<V>) {
    return value;
  } else {
    auto sum = value[0];
    for (size_t lane = 1; lane < sizeof value / sizeof sum; ++lane) sum += value[lane];
    return sum;
  }
}

// N contiguous values of type V, intended to stay in registers.
template <typename V, int N>
struct RegisterBlock {
  V values[N];

  // Calls body(n, offset) for each value, unrolled. The offset counts elements of type T.
  template <typename T, typename Body>
  static DAOD_INLINE void for_each_value(const Body& body) {
#pragma GCC unroll 8
    for (int n = 0; n < N; ++n) body(n, n * (std::is_arithmetic_v<V> ? 1 : kLanes<AccType<T>>));
  }

  template <typename T>
  static DAOD_INLINE RegisterBlock load_from(const T* source) {
    RegisterBlock block;
    for_each_value<T>([&](int n, int64_t i)
                          DAOD_ALWAYS_INLINE { block.values[n] = load<V>(source + i); });
    return block;
  }

  template <typename T>
  DAOD_INLINE void store_to(T* destination) const {
    for_each_value<T>([&](int n, int64_t i)
                          DAOD_ALWAYS_INLINE { store(destination + i, values[n]); });
  }

  // *this += weight * other
  template <typename AccT>
  DAOD_INLINE void add_scaled(AccT weight, const RegisterBlock& other) {
    for_each_value<AccT>([&](int n, int64_t) DAOD_ALWAYS_INLINE {
      values[n] = multiply_add(broadcast<V>(weight), other.values[n], values[n]);
    });
  }

  // *sums += weight * *this
  template <typename AccT>
  DAOD_INLINE void add_scaled_to(AccT* sums, AccT weight) const {
    for_each_value<AccT>([&](int n, int64_t i) DAOD_ALWAYS_INLINE {
      store(sums + i, multiply_add(broadcast<V>(weight), values[n], load<V>(sums + i)));
    });
  }
};

// Covers [0, count) with calls of body.operator()<V, N>(offset), each for the longest
// RegisterBlock<V, N> that fits, from kUnroll vectors down to one scalar.
template <typename AccT, int kUnroll, typename Body>
DAOD_INLINE void for_each_register_block(int64_t count, const Body& body) {
  int64_t offset = 0;
  const auto process_blocks = [&]<typename V, int N>() DAOD_ALWAYS_INLINE {
    constexpr int64_t kLength = sizeof(RegisterBlock<V, N>) / sizeof(AccT);
    for (; offset + kLength <= count; offset += kLength) body.template operator()<V, N>(offset);
  };
  process_blocks.template operator()<VecType<AccT>, kUnroll>();
  if (offset == count) return;
  process_blocks.template operator()<VecType<AccT>, 1>();
  process_blocks.template operator()<AccT, 3>();
  process_blocks.template operator()<AccT, 1>();
}

// Covers [0, count) with calls of body.operator()<V>(offset).
template <typename AccT, typename Body>
DAOD_INLINE void for_each_vector(int64_t count, const Body& body) {
  int64_t offset = 0;
  for (; offset + kLanes<AccT> <= count; offset += kLanes<AccT>) {
    body.template operator()<VecType<AccT>>(offset);
  }
  for (; offset < count; ++offset) body.template operator()<AccT>(offset);
}

// Computes the sums of the first `column_count` columns of a matrix with row stride `stride`.
template <typename T>
void sum_rows(const T* matrix, int64_t row_count, int64_t stride, int64_t column_count,
              AccType<T>* sums) {
  fill_zeros(sums, column_count);
  for (int64_t row = 0; row < row_count; ++row, matrix += stride) {
    for_each_vector<AccType<T>>(column_count, [&]<typename V>(int64_t c) DAOD_ALWAYS_INLINE {
      store(sums + c, load<V>(sums + c) + load<V>(matrix + c));
    });
  }
}

}  // namespace daod::DAOD_BACKEND
