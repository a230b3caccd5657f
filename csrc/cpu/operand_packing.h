// GEMM operands packed into 32-bit words: one fp32 value, or two bf16 values adjacent in the
// reduction dimension. Words are stored as floats, and only accumulate_dot interprets them.
//
// Conversions round to nearest. The AVX-512 bf16 instructions flush denormals to zero.
#pragma once

#include "cpu/vector.h"

namespace daod::DAOD_BACKEND {

template <typename T>
constexpr int64_t kValuesPerWord = std::is_same_v<T, BFloat16> ? 2 : 1;

// Returns `sums` plus the dot product of the words in `left` and `right`, per lane.
template <typename T>
DAOD_INLINE FloatVec accumulate_dot(FloatVec left, FloatVec right, FloatVec sums) {
  if constexpr (kValuesPerWord<T> == 1) {
    return multiply_add(left, right, sums);
  } else {
#ifdef __AVX512BF16__
    return _mm512_dpbf16_ps(sums, std::bit_cast<__m512bh>(left), std::bit_cast<__m512bh>(right));
#else
    const auto a = std::bit_cast<UInt32Vec>(left);
    const auto b = std::bit_cast<UInt32Vec>(right);
    sums = multiply_add(std::bit_cast<FloatVec>(a & 0xffff0000),
                        std::bit_cast<FloatVec>(b & 0xffff0000), sums);
    return multiply_add(std::bit_cast<FloatVec>(a << 16), std::bit_cast<FloatVec>(b << 16), sums);
#endif
  }
}

DAOD_INLINE FloatVec broadcast_word(const float* word) {
  return std::bit_cast<FloatVec>(UInt32Vec{} + load_bytes<uint32_t>(word));
}

// Like `store`, but uses the hardware bf16 conversion if available.
template <typename T, typename V>
DAOD_INLINE void store_fast(T* destination, V value) {
#ifdef __AVX512BF16__
  if constexpr (kValuesPerWord<T> == 2 && std::is_same_v<V, FloatVec>) {
    const __m256bh bits = _mm512_cvtneps_pbh(value);
    std::memcpy(static_cast<void*>(destination), &bits, sizeof bits);
    return;
  }
#endif
  store(destination, value);
}

// Packs contiguous values, multiplied by `factor`, into a vector of words.
template <typename T>
DAOD_INLINE FloatVec pack_contiguous(const float* source, float factor) {
  const FloatVec low = factor * load<FloatVec>(source);
  if constexpr (kValuesPerWord<T> == 1) {
    return low;
  } else {
    const FloatVec high = factor * load<FloatVec>(source + kLanes<float>);
#ifdef __AVX512BF16__
    return std::bit_cast<FloatVec>(_mm512_cvtne2ps_pbh(high, low));
#else
    const UInt16Vec halves[] = {convert_to_16bit(low, T{}), convert_to_16bit(high, T{})};
    return load_bytes<FloatVec>(halves);
#endif
  }
}

// Packs get_value(0) and, for bf16, get_value(1) into one word per lane.
template <typename T, typename V, typename GetValue>
DAOD_INLINE V pack_interleaved(const GetValue& get_value) {
  if constexpr (kValuesPerWord<T> == 1) {
    return get_value(0);
  } else if constexpr (std::is_arithmetic_v<V>) {
    return std::bit_cast<float>(T(get_value(0)).x | uint32_t{T(get_value(1)).x} << 16);
  } else {
#ifdef __AVX512BF16__
    const UInt32Vec lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return std::bit_cast<FloatVec>(_mm512_permutexvar_epi16(
        std::bit_cast<__m512i>(lanes | (lanes + 16) << 16),
        std::bit_cast<__m512i>(_mm512_cvtne2ps_pbh(get_value(1), get_value(0)))));
#else
    return std::bit_cast<FloatVec>(round_to_bfloat16_bits(get_value(0)) |
                                   round_to_bfloat16_bits(get_value(1)) << 16);
#endif
  }
}

}  // namespace daod::DAOD_BACKEND
